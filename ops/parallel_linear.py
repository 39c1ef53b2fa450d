from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from encfuse.ops import checks, product
from encfuse.ops.kernel import Kernel
from encfuse.ops.op import Op, register


@dataclass
class ParallelLinear(Op[list[Tensor]]):
    """`input @ weight.T + bias` for up to three weights of one shape, such as Q, K and V, in one launch.

    With `scales`, `input` is FP8 from `quantise`, and so are the products.
    """

    input: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    scales: Tensor | None = None
    live_rows: Tensor | None = None

    def check(self) -> None:
        checks.live_rows(self.live_rows, self.input)
        counts = range(1, product.MAX_PRODUCTS + 1)
        product.check_parallel([self.input], self.weights, self.biases, counts, self.scales)

    def check_kernel(self) -> None:
        product.check_kernel(self.input, self.weights[0], self.scales)

    def allocate(self) -> list[Tensor]:
        return [weight.new_empty(product.output_shape(self.input, weight)) for weight in self.weights]

    def reference(self) -> list[Tensor]:
        return [
            product.reference(self.input, weight, bias, self.scales).to(weight.dtype).contiguous()
            for weight, bias in zip(self.weights, self.biases, strict=True)
        ]

    def flops(self) -> int:
        return sum(product.flops(self.input, weight) for weight in self.weights)

    def _product(self) -> product.Product:
        return product.Product.of(self.input, self.weights, scales=self.scales, live_rows=self.live_rows)

    def kernels(self) -> set[Kernel]:
        return self._product().kernels()

    def launch(self, outputs: list[Tensor]) -> None:
        self._product().launch([self.input] * len(outputs), self.weights, self.biases, outputs)


parallel_linear = register(ParallelLinear)
