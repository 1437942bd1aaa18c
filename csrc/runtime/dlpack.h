// torch's dtypes and devices in DLPack's terms.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include "../abi.h"

namespace tto {

// Zero bits for a dtype that DLPack lacks.
inline DLDataType to_dlpack(c10::ScalarType type) {
  using T = c10::ScalarType;
  switch (type) {
    case T::Bool: return {kDLBool, 8, 1};
    case T::Byte: return {kDLUInt, 8, 1};
    case T::UInt16: return {kDLUInt, 16, 1};
    case T::UInt32: return {kDLUInt, 32, 1};
    case T::UInt64: return {kDLUInt, 64, 1};
    case T::Char: return {kDLInt, 8, 1};
    case T::Short: return {kDLInt, 16, 1};
    case T::Int: return {kDLInt, 32, 1};
    case T::Long: return {kDLInt, 64, 1};
    case T::Half: return {kDLFloat, 16, 1};
    case T::BFloat16: return {kDLBfloat, 16, 1};
    case T::Float: return {kDLFloat, 32, 1};
    case T::Double: return {kDLFloat, 64, 1};
    case T::ComplexHalf: return {kDLComplex, 32, 1};
    case T::ComplexFloat: return {kDLComplex, 64, 1};
    case T::ComplexDouble: return {kDLComplex, 128, 1};
    case T::Float8_e5m2: return {kDLFloat8_e5m2, 8, 1};
    case T::Float8_e4m3fn: return {kDLFloat8_e4m3fn, 8, 1};
    case T::Float8_e5m2fnuz: return {kDLFloat8_e5m2fnuz, 8, 1};
    case T::Float8_e4m3fnuz: return {kDLFloat8_e4m3fnuz, 8, 1};
    case T::Float8_e8m0fnu: return {kDLFloat8_e8m0fnu, 8, 1};
    case T::Float4_e2m1fn_x2: return {kDLFloat4_e2m1fn, 4, 2};
    default: return {0, 0, 0};
  }
}

inline DLDevice to_dlpack(c10::Device device) {
  return device.is_cuda() ? DLDevice{kDLCUDA, device.index()} : DLDevice{kDLCPU, 0};
}

}  // namespace tto
