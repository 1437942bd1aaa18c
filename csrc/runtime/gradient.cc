// The autograd node is compiled apart from the rest, and at the same time. It stands on C++ classes that torch
// changes freely. Under a release that it does not compile with, builder/runtime_build.py leaves it out, and
// Python records every derived gradient. It keeps no state, and so may serve another copy of the runtime.
#include "gradient.h"

extern "C" __attribute__((visibility("default"))) void tto_record_derived(const tto::DerivedGradient& gradient,
                                                                          c10::ArrayRef<c10::IValue> arguments,
                                                                          c10::ArrayRef<c10::IValue> results) {
  tto::DerivedBackward::record(gradient, arguments, results);
}
