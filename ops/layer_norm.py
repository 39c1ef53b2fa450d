from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import checks, rows
from encfuse.ops.kernel import Kernel
from encfuse.ops.layout import matrix, row_count
from encfuse.ops.op import Op, register


@dataclass
class LayerNorm(Op[Tensor]):
    """Layer norm over the last dimension, or RMS norm if not `centred`. `residual` is added to its result.

    The weights may be fp32 beside 16-bit rows. The result and `residual` are `dtype`, by default the input's.
    """

    input: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 1e-5
    residual: Tensor | None = None
    centred: bool = True
    dtype: torch.dtype | None = None
    live_rows: Tensor | None = None

    def _norm(self) -> rows.Norm:
        return rows.Norm(self.weight, self.bias, self.eps, self.centred, self.dtype)

    def check(self) -> None:
        checks.live_rows(self.live_rows, self.input)
        checks.floating("input", self.input, min_dims=1)
        self._norm().check("", self.input.shape[-1], self.input, self.input.dtype)
        checks.typed(
            "residual", self.residual, self.input.shape, [self.dtype or self.input.dtype], self.input
        )

    def check_kernel(self) -> None:
        checks.kernel_dtype("input", self.input.dtype)
        checks.kernel_dtype("dtype", self.dtype or self.input.dtype)
        checks.kernel_width("the width of `input`", self.input.shape[-1], rows.MAX_WIDTH)
        checks.kernel_rows("input", row_count(self.input))

    def allocate(self) -> Tensor:
        return self.input.new_empty(self.input.shape, dtype=self.dtype)

    def reference(self) -> Tensor:
        normed = self._norm().reference(self.input)
        return (normed if self.residual is None else normed + self.residual).contiguous()

    def kernels(self) -> set[Kernel]:
        return rows.norm_kernels(
            self.input.dtype, self._norm(), row_count(self.input), self.input.shape[-1], self.live_rows
        )

    def launch(self, outputs: Tensor) -> None:
        rows.normalise(matrix(self.input), self._norm(), outputs, self.residual, self.live_rows)


layer_norm = register(LayerNorm)
