import dataclasses
from dataclasses import dataclass

from torch import Tensor

from encfuse.ops import checks, product, rows
from encfuse.ops.kernel import Kernel
from encfuse.ops.linear import Linear
from encfuse.ops.op import Op, register


@dataclass
class LinearNorm(Op[tuple[Tensor, Tensor]]):
    """`total = input @ weight.T + bias + residual`; returns `total` and its layer norm."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    residual: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float = 1e-5

    def _linear(self) -> Linear:
        return Linear(self.input, self.weight, self.bias, "none", self.residual)

    def _norm(self) -> rows.Norm:
        return rows.Norm(self.norm_weight, self.norm_bias, self.eps)

    def check(self) -> None:
        self._linear().check()
        self._norm().check("norm_", self.weight.shape[0], self.input)

    def check_kernel(self) -> None:
        self._linear().check_kernel()
        checks.kernel_width("the number of rows of `weight`", self.weight.shape[0], rows.MAX_WIDTH)

    def allocate(self) -> tuple[Tensor, Tensor]:
        return self._linear().allocate(), self._linear().allocate()

    def reference(self) -> tuple[Tensor, Tensor]:
        total = self._linear().reference()
        return total, self._norm().reference(total)

    def flops(self) -> int:
        return self._linear().flops()

    def _product(self) -> product.Product:
        return dataclasses.replace(self._linear().as_product(), has_norm=True)

    def kernels(self) -> set[Kernel]:
        return self._product().kernels()

    def launch(self, outputs: tuple[Tensor, Tensor]) -> None:
        total, normed = outputs
        self._product().launch(
            [self.input], [self.weight], [self.bias], [total], self.residual, self._norm(), normed
        )


linear_norm = register(LinearNorm)
