from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import checks, fp8, rows
from encfuse.ops.kernel import Kernel
from encfuse.ops.layout import matrix, row_count
from encfuse.ops.op import Op, register


@dataclass
class Quantise(Op[tuple[Tensor, Tensor]]):
    """The rows in FP8, after a layer norm if `eps` is given, or an RMS norm if that is not `centred`.

    Returns E4M3 values and fp32 scales (..., 1), which the products take as `input` and `scales`.
    """

    input: Tensor
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float | None = None
    centred: bool = True
    live_rows: Tensor | None = None

    def _norm(self) -> rows.Norm | None:
        return rows.Norm.optional("norm_", self.norm_weight, self.norm_bias, self.eps, self.centred)

    def check(self) -> None:
        checks.live_rows(self.live_rows, self.input)
        checks.floating("input", self.input, min_dims=1)
        if not self.input.shape[-1]:
            raise ValueError("`input` must have rows of at least one element")
        if norm := self._norm():
            norm.check("norm_", self.input.shape[-1], self.input, self.input.dtype)

    def check_kernel(self) -> None:
        checks.kernel_dtype("input", self.input.dtype)
        checks.kernel_width("the width of `input`", self.input.shape[-1], rows.MAX_WIDTH, fp8.WIDTH_MULTIPLE)
        checks.kernel_rows("input", row_count(self.input))

    def allocate(self) -> tuple[Tensor, Tensor]:
        return fp8.allocate(self.input, self.input.shape, blocks=1)

    def unrounded(self) -> Tensor:
        if not (norm := self._norm()):
            return self.input
        norm.dtype = torch.promote_types(self.input.dtype, torch.float32)
        return norm.reference(self.input)

    def reference(self) -> tuple[Tensor, Tensor]:
        return fp8.quantise_rows(self.unrounded())

    def kernels(self) -> set[Kernel]:
        size = row_count(self.input), self.input.shape[-1]
        return rows.quantise_kernels(self.input.dtype, self._norm(), *size, self.live_rows)

    def launch(self, outputs: tuple[Tensor, Tensor]) -> None:
        rows.quantise(matrix(self.input), self._norm(), *outputs, self.live_rows)


quantise = register(Quantise)
