"""A kernel: one specialisation of a template in csrc/, and the source file that instantiates it."""

import ctypes
import functools
import re
from dataclasses import dataclass
from typing import Any

import torch

Pointer = ctypes.c_void_p
Int = ctypes.c_int32
Long = ctypes.c_int64
Float = ctypes.c_float
TensorMap = ctypes.c_uint8 * 128


class Bounds(ctypes.Structure):
    _fields_ = (("lower", Pointer), ("upper", Pointer))


class RowNorm(ctypes.Structure):
    _fields_ = (("weight", Pointer), ("bias", Pointer), ("epsilon", Float))


class Matrix(ctypes.Structure):
    _fields_ = (("start", Pointer), ("stride", Long), ("ceilings", Pointer))


class Divisor(ctypes.Structure):
    _fields_ = (("value", ctypes.c_uint32), ("multiplier", ctypes.c_uint32), ("shift", ctypes.c_uint32))


@functools.lru_cache(maxsize=4096)
def divisor(value: int) -> Divisor:
    """`n * multiplier >> shift == n // value` for every `n` below 2**31."""
    shift = 31 + (value - 1).bit_length()
    return Divisor(value, -(-(1 << shift) // value), shift)


C_TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float8_e4m3fn: "e4m3",
    torch.bool: "uint8_t",
    torch.uint8: "uint8_t",
    torch.int32: "int32_t",
    torch.int64: "int64_t",
    None: "void",
}
_PADDING = "padding_"


def parameters(**fields: Any) -> type[ctypes.Structure]:
    """Mirror a kernel's `Params` struct. The kernel's source asserts that the two agree."""

    def structure(members: dict[str, Any]) -> type[ctypes.Structure]:
        return type("Params", (ctypes.Structure,), {"_fields_": list(members.items())})

    # A struct that holds a tensor map is as aligned as the map, and the driver copies all of it.
    return structure({**fields, _PADDING: ctypes.c_uint8 * (-ctypes.sizeof(structure(fields)) % 128)})


def spell(argument: Any) -> str:
    """Write a template argument in C++."""
    if isinstance(argument, bool):
        return str(argument).lower()
    return C_TYPES[argument] if argument is None or isinstance(argument, torch.dtype) else str(argument)


def instance(template: str, *arguments: Any) -> str:
    return f"{template}<{', '.join(map(spell, arguments))}>"


@dataclass(frozen=True)
class Kernel:
    header: str
    type_name: str
    params: type[ctypes.Structure]
    cluster_size: int = 1

    def __hash__(self) -> int:
        return hash(self.type_name)

    @functools.cached_property
    def name(self) -> str:
        return "_".join(["encfuse", *re.findall(r"\w+", re.sub(r"\w+::", "", self.type_name))])

    @property
    def source(self) -> str:
        cluster = f"__cluster_dims__({self.cluster_size}, 1, 1)" if self.cluster_size > 1 else ""
        offsets = (
            f"static_assert(offsetof(K::Params, {name}) == {getattr(self.params, name).offset});"
            for name, *_ in self.params._fields_
            if name != _PADDING
        )
        return "\n".join(
            [
                f'#include "{self.header}"',
                "using namespace encfuse;",
                f"using K = {self.type_name};",
                *offsets,
                f"static_assert(sizeof(K::Params) <= {ctypes.sizeof(self.params)});",
                f'extern "C" __global__ {cluster} __launch_bounds__(K::kThreads, K::kBlocksPerSm)',
                f"void {self.name}(const __grid_constant__ K::Params params) {{ K::run(params); }}\n",
            ]
        )
