"""Launch the kernel of csrc/elementwise.cuh."""

import functools

import torch
from torch import Tensor

from encfuse.ops import driver
from encfuse.ops.kernel import Kernel, Long, Pointer, instance, parameters
from encfuse.ops.layout import ceil_div, dense

_BYTES_PER_BLOCK = 256 * 16
_Params = parameters(input=Pointer, output=Pointer, size=Long, width=Long)


@functools.cache
def kernel(dtype: torch.dtype, activation: str, gated: bool) -> Kernel:
    return Kernel(
        "elementwise.cuh", instance("Elementwise", dtype, f"Activation::{activation}", gated), _Params
    )


def launch(input: Tensor, output: Tensor, activation: str, gated: bool) -> None:
    input = dense(input)
    params = _Params(input.data_ptr(), output.data_ptr(), output.numel(), output.shape[-1] if gated else 0)
    blocks = ceil_div(output.nbytes, _BYTES_PER_BLOCK)
    driver.launch(kernel(input.dtype, activation, gated=gated), params, input.device, blocks)
