import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import checks, product, rows
from encfuse.ops.kernel import Kernel
from encfuse.ops.linear import Linear
from encfuse.ops.op import Op, register


@dataclass
class LinearNorm(Op[tuple[Tensor, Tensor]]):
    """`total = (input @ weight.T + bias) * gain + residual`; returns `total` and its layer norm.

    As autocast has it, the residual and the norm's weights may be fp32. The norm is returned as `norm_dtype`.
    """

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float = 1e-5
    norm_dtype: torch.dtype | None = None
    live_rows: Tensor | None = None
    gain: Tensor | None = None

    def _linear(self) -> Linear:
        return Linear(
            self.input, self.weight, self.bias, "none", self.residual, None, self.live_rows, self.gain
        )

    def _norm(self) -> rows.Norm:
        return rows.Norm(self.norm_weight, self.norm_bias, self.eps, dtype=self.norm_dtype)

    def check(self) -> None:
        self._linear().check()
        self._norm().check("norm_", self.weight.shape[0], self.input, self._linear().result_dtype())

    def check_kernel(self) -> None:
        self._linear().check_kernel()
        checks.kernel_width("the number of rows of `weight`", self.weight.shape[0], rows.MAX_WIDTH)
        checks.kernel_dtype("norm_dtype", self.norm_dtype or self.input.dtype)

    def allocate(self) -> tuple[Tensor, Tensor]:
        total = self._linear().allocate()
        return total, torch.empty_like(total, dtype=self.norm_dtype)

    def reference(self) -> tuple[Tensor, Tensor]:
        total = self._linear().reference()
        return total, self._norm().reference(total)

    def flops(self) -> int:
        return self._linear().flops()

    def _product(self) -> product.Product:
        return dataclasses.replace(self._linear().as_product(), norm=self._norm())

    def kernels(self) -> set[Kernel]:
        return self._product().kernels()

    def launch(self, outputs: tuple[Tensor, Tensor]) -> None:
        total, normed = outputs
        self._product().launch(
            [self.input], [self.weight], [self.bias], [total], self.residual, normed, self.gain
        )


linear_norm = register(LinearNorm)
