// What device code takes from torch's headers, and stand-ins for the macros that would register an extension.
#pragma once

#include <ATen/AccumulateType.h>
#include <ATen/OpMathType.h>
#include <ATen/core/TensorAccessor.h>
#include <c10/core/ScalarType.h>

#include <algorithm>
#include <iostream>
#include <limits>
#include <optional>
#include <tuple>
#include <vector>

#include "parameters.cuh"

namespace torch {
using namespace at;
}

namespace tto {
TTO_TYPE(c10::Half, "f2-");
TTO_TYPE(c10::BFloat16, "f2b");
TTO_TYPE(c10::Float8_e4m3fn, "f14");
TTO_TYPE(c10::Float8_e5m2, "f15");
}  // namespace tto

// Such blocks are cut from the source itself. One in a header becomes a template that nothing instantiates.
#undef TORCH_LIBRARY
#undef TORCH_LIBRARY_FRAGMENT
#undef TORCH_LIBRARY_IMPL
#define TTO_UNUSED_BLOCK(m) template <class Module> static void C10_ANONYMOUS_VARIABLE(tto_unused)(Module& m)
#define TORCH_LIBRARY(space, m) TTO_UNUSED_BLOCK(m)
#define TORCH_LIBRARY_FRAGMENT(space, m) TTO_UNUSED_BLOCK(m)
#define TORCH_LIBRARY_IMPL(space, key, m) TTO_UNUSED_BLOCK(m)
#define PYBIND11_MODULE(name, m) TTO_UNUSED_BLOCK(m)
