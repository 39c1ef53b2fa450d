import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import checks, driver, lookahead
from encfuse.ops.casting import FEW_TENSORS, MANY_TENSORS, Casting, allocate_copies, casts_struct
from encfuse.ops.kernel import Kernel, instance
from encfuse.ops.layout import ceil_div, dense
from encfuse.ops.op import Op, register

_CHUNKS_PER_BLOCK = 8


@functools.cache
def _specialise(source: torch.dtype, destination: torch.dtype, tensors: int) -> Kernel:
    return Kernel("cast.cuh", instance("Cast", source, destination, tensors), casts_struct(tensors))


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
        begun = lookahead.cast_begun(self.inputs, self.dtype)
        return begun.outputs if begun else allocate_copies(self.inputs, self.dtype)

    def reference(self) -> list[Tensor]:
        return [
            input.to(self.dtype, copy=True, memory_format=torch.contiguous_format) for input in self.inputs
        ]

    def _tensors_per_launch(self) -> int:
        """A launch with few parameters is a microsecond quicker."""
        return FEW_TENSORS if len(self.inputs) <= FEW_TENSORS else MANY_TENSORS

    def _kernel(self) -> Kernel:
        return _specialise(self.inputs[0].dtype, self.dtype, self._tensors_per_launch())

    def kernels(self) -> set[Kernel]:
        return {self._kernel()}

    def launch(self, outputs: list[Tensor]) -> None:
        casting = lookahead.arrive_at_cast(self.inputs, self.dtype) or Casting(
            [dense(x) for x in self.inputs], outputs
        )
        while not casting.is_done():
            params = casting.take(self._tensors_per_launch())
            driver.launch(
                self._kernel(), params, outputs[0].device, ceil_div(params.chunks, _CHUNKS_PER_BLOCK)
            )


cast = register(Cast)
