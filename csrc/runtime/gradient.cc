// The autograd node is compiled apart from the rest, and at the same time. It stands on C++ classes that torch
// changes freely. Under a release that it does not compile with, builder/runtime.py leaves it out, and Python
// records every derived gradient.
#include "description.h"

#ifndef TTO_WITHOUT_NODE
#include "gradient.h"

const tto::Recorder tto::record_derived = tto::DerivedBackward::record;
#else
const tto::Recorder tto::record_derived = nullptr;
#endif
