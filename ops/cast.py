import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import checks, driver
from encfuse.ops.kernel import Int, Kernel, Long, Pointer, instance, parameters
from encfuse.ops.layout import ceil_div, dense
from encfuse.ops.op import Op, register

_PER_LAUNCH = 128
_ELEMENTS_PER_BLOCK = 256 * 16
_Params = parameters(
    sources=Pointer * _PER_LAUNCH,
    destinations=Pointer * _PER_LAUNCH,
    sizes=Long * _PER_LAUNCH,
    first_blocks=Int * _PER_LAUNCH,
)


@functools.cache
def _specialise(source: torch.dtype, destination: torch.dtype) -> Kernel:
    return Kernel("cast.cuh", instance("Cast", source, destination), _Params)


@dataclass
class Cast(Op[list[Tensor]]):
    """Contiguous copies, in `dtype`, of tensors that share a dtype and a device."""

    inputs: Sequence[Tensor]
    dtype: torch.dtype

    def check(self) -> None:
        if not self.inputs:
            raise ValueError("`inputs` is empty")
        checks.floating("inputs[0]", self.inputs[0])
        checks.floating_dtype("dtype", self.dtype)
        for index, input in enumerate(self.inputs):
            checks.operand(f"inputs[{index}]", input, input.shape, self.inputs[0])

    def check_kernel(self) -> None:
        checks.kernel_dtype("inputs[0]", self.inputs[0].dtype)
        checks.kernel_dtype("dtype", self.dtype)

    def allocate(self) -> list[Tensor]:
        return [input.new_empty(input.shape, dtype=self.dtype) for input in self.inputs]

    def reference(self) -> list[Tensor]:
        return [
            input.to(self.dtype, copy=True, memory_format=torch.contiguous_format) for input in self.inputs
        ]

    def kernels(self) -> set[Kernel]:
        return {_specialise(self.inputs[0].dtype, self.dtype)}

    def launch(self, outputs: list[Tensor]) -> None:
        pairs = [
            (dense(input), output)
            for input, output in zip(self.inputs, outputs, strict=True)
            if input.numel()
        ]
        # Last tensors first, so that L2 is left with those that are needed first.
        for first in range(0, len(pairs), _PER_LAUNCH):
            sources, destinations = zip(*pairs[::-1][first : first + _PER_LAUNCH], strict=True)
            sizes = tuple(map(Tensor.numel, sources))
            ends = list(itertools.accumulate(ceil_div(size, _ELEMENTS_PER_BLOCK) for size in sizes))
            first_blocks = (0, *ends, *ends[-1:] * _PER_LAUNCH)[:_PER_LAUNCH]
            addresses = (tuple(map(Tensor.data_ptr, tensors)) for tensors in (sources, destinations))
            kernel = _specialise(sources[0].dtype, self.dtype)
            driver.launch(kernel, _Params(*addresses, sizes, first_blocks), outputs[0].device, ends[-1])


cast = register(Cast)
