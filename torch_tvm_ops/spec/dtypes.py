"""The dtypes that torch and DLPack share, under the names that each tool gives them."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class DType:
    name: str  # torch's
    code: int  # c10::ScalarType, whose values torch keeps stable for its file formats
    size: int  # bytes
    cuda: str
    triton: str | None
    cute: str | None

    @property
    def torch(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.name)
        return dtype

    @property
    def dlpack(self) -> str:
        """A C initialiser for its DLDataType."""
        if self.name.startswith("float8"):
            return f"{{kDL{self.name.capitalize()}, 8, 1}}"
        family = self.name.rstrip("0123456789").capitalize().replace("Uint", "UInt")
        return f"{{kDL{family}, {8 * self.size}, 1}}"


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 11, 1, "bool", "u1", "Boolean"),
        DType("uint8", 0, 1, "uint8_t", "u8", "Uint8"),
        DType("uint16", 27, 2, "uint16_t", "u16", "Uint16"),
        DType("uint32", 28, 4, "uint32_t", "u32", "Uint32"),
        DType("uint64", 29, 8, "uint64_t", "u64", "Uint64"),
        DType("int8", 1, 1, "int8_t", "i8", "Int8"),
        DType("int16", 2, 2, "int16_t", "i16", "Int16"),
        DType("int32", 3, 4, "int32_t", "i32", "Int32"),
        DType("int64", 4, 8, "int64_t", "i64", "Int64"),
        DType("float16", 5, 2, "__half", "fp16", "Float16"),
        DType("bfloat16", 15, 2, "__nv_bfloat16", "bf16", "BFloat16"),
        DType("float32", 6, 4, "float", "fp32", "Float32"),
        DType("float64", 7, 8, "double", "fp64", "Float64"),
        DType("complex32", 8, 4, "__half2", None, None),
        DType("complex64", 9, 8, "float2", None, None),
        DType("complex128", 10, 16, "double2", None, None),
        DType("float8_e5m2", 23, 1, "__nv_fp8_e5m2", "fp8e5", "Float8E5M2"),
        DType("float8_e4m3fn", 24, 1, "__nv_fp8_e4m3", "fp8e4nv", "Float8E4M3FN"),
        DType("float8_e5m2fnuz", 25, 1, "uint8_t", None, None),
        DType("float8_e4m3fnuz", 26, 1, "uint8_t", None, None),
        DType("float8_e8m0fnu", 44, 1, "__nv_fp8_e8m0", None, "Float8E8M0FNU"),
        DType("float4_e2m1fn_x2", 45, 1, "__nv_fp4x2_e2m1", None, None),
    )
}

ALIASES = {"half": "float16", "double": "float64", "long": "int64", "short": "int16"}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_float(name: str) -> bool:
    return name.startswith(("float", "bfloat"))


def is_narrow_float(name: str) -> bool:
    """Whether arithmetic on this dtype is carried out in float32."""
    return is_float(name) and name not in ("float32", "float64")


def widened(name: str) -> str:
    return "float32" if is_narrow_float(name) else name


def integer_range(name: str) -> tuple[int, int]:
    if name == "bool":
        return 0, 1
    info = torch.iinfo(DTYPES[name].torch)
    return info.min, info.max
