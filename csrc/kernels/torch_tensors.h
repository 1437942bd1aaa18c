// The part of <torch/extension.h> that launchers use, which compiles in a fraction of its time.
// The operators that a source names are included after this, each from its own header.
#pragma once

#define AT_PER_OPERATOR_HEADERS
#include <ATen/DeviceGuard.h>
#include <ATen/Dispatch.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include "torch_scalars.h"

namespace torch {
using Dtype = at::ScalarType;
using std::nullopt;
using std::optional;
constexpr Dtype kUInt8 = Dtype::Byte, kInt8 = Dtype::Char, kInt16 = Dtype::Short, kInt32 = Dtype::Int,
                kInt64 = Dtype::Long, kFloat16 = Dtype::Half, kFloat32 = Dtype::Float, kFloat64 = Dtype::Double;
constexpr Dtype kU8 = kUInt8, kI8 = kInt8, kI16 = kInt16, kI32 = kInt32, kI64 = kInt64, kF16 = kFloat16,
                kF32 = kFloat32, kF64 = kFloat64;
}  // namespace torch
