"""Argument checks whose messages name the argument."""

from collections.abc import Collection, Sequence, Sized

import torch
from torch import Tensor

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_ROWS = 2**31 - 2**16  # kernels count rows in 32 bits, and round them up to tiles


class Unsupported(ValueError):
    """The call is well formed, and no kernel takes it."""


def floating(name: str, tensor: Tensor, min_dims: int = 0) -> None:
    if not tensor.is_floating_point():
        raise TypeError(f"`{name}` must be a floating-point tensor, not {tensor.dtype}")
    if tensor.dim() < min_dims:
        raise ValueError(
            f"`{name}` must have at least {min_dims} dimensions, not shape {tuple(tensor.shape)}"
        )


def floating_dtype(name: str, dtype: torch.dtype | None) -> None:
    if dtype is not None and not dtype.is_floating_point:
        raise TypeError(f"`{name}` must be a floating-point type, not {dtype}")


def dimensions(name: str, tensor: Tensor, *meanings: str) -> None:
    if tensor.dim() != len(meanings):
        raise ValueError(f"`{name}` must have shape ({', '.join(meanings)}), not {tuple(tensor.shape)}")


def on_device(name: str, tensor: Tensor, like: Tensor) -> None:
    if tensor.device != like.device:
        raise ValueError(f"`{name}` must be on {like.device}, not on {tensor.device}")


def operand(name: str, tensor: Tensor | None, shape: tuple[int, ...], like: Tensor) -> None:
    """If the tensor is given, it has this shape, and the dtype and device of `like`."""
    typed(name, tensor, shape, (like.dtype,), like)


def own_or_fp32(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """Autocast keeps residuals and the weights of norms in fp32."""
    return (dtype, torch.float32) if dtype.itemsize < 4 else (dtype,)


def typed(
    name: str, tensor: Tensor | None, shape: Sequence[int], dtypes: Collection[torch.dtype], like: Tensor
) -> None:
    """If the tensor is given, it has this shape, one of these dtypes, and the device of `like`."""
    if tensor is None:
        return
    if tensor.dtype not in dtypes:
        raise TypeError(f"`{name}` must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    on_device(name, tensor, like)
    if tensor.shape != shape:
        raise ValueError(f"`{name}` must have shape {tuple(shape)}, not {tuple(tensor.shape)}")


def live_rows(count: Tensor | None, like: Tensor) -> None:
    typed("live_rows", count, (), [torch.int32], like)


def additive(name: str, tensor: Tensor | None, shape: tuple[int, ...], like: Tensor) -> None:
    """If the tensor is given, it broadcasts to this shape, in fp32 or in the dtype of `like`."""
    if tensor is None:
        return
    if tensor.dtype not in (like.dtype, torch.float32):
        raise TypeError(f"`{name}` is added, so it must be {like.dtype} or torch.float32, not {tensor.dtype}")
    on_device(name, tensor, like)
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.dim() > len(shape) or not all(size == 1 or size == wanted for size, wanted in sizes):
        raise ValueError(f"`{name}` must broadcast to {tuple(shape)}, and has shape {tuple(tensor.shape)}")


def image_tokens(name: str, tensor: Tensor, height: int, width: int) -> None:
    """The tensor is (batch, height * width, channels) or (batch, height, width, channels)."""
    floating(name, tensor)
    if height < 1 or width < 1 or tuple(tensor.shape[1:-1]) not in ((height * width,), (height, width)):
        raise ValueError(
            f"`{name}` must hold images of {height} x {width} tokens, and has shape {tuple(tensor.shape)}"
        )


def length(name: str, entries: Sized, allowed: Collection[int]) -> None:
    if len(entries) not in allowed:
        raise ValueError(f"`{name}` must hold {' or '.join(map(str, allowed))} entries, not {len(entries)}")


def one_of(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}")


def kernel_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_TYPES:
        raise Unsupported(f"`{name}` is {dtype}; the kernel takes {', '.join(map(str, FLOAT_TYPES))}")


def kernel_width(what: str, width: int, limit: int = 2**20, multiple: int = 8) -> None:
    if not isinstance(width, int):
        width = int(width)  # kernels are chosen by width, so a symbolic one is fixed, with a guard
    if width % multiple or not 0 < width <= limit:
        raise Unsupported(f"{what} is {width}; the kernel takes multiples of {multiple} up to {limit}")


def kernel_rows(name: str, rows: int) -> None:
    if rows > MAX_ROWS:
        raise Unsupported(f"`{name}` has {rows} rows; the kernel takes up to {MAX_ROWS}")
