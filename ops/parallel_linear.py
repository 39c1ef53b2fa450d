from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from encfuse.ops import product
from encfuse.ops.kernel import Kernel
from encfuse.ops.op import Op, register


@dataclass
class ParallelLinear(Op[list[Tensor]]):
    """`input @ weight.T + bias` for up to three weights of one shape, such as Q, K and V, in one launch."""

    input: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]

    def check(self) -> None:
        product.check_parallel([self.input], self.weights, self.biases, range(1, product.MAX_PRODUCTS + 1))

    def check_kernel(self) -> None:
        product.check_kernel(self.input, self.weights[0])

    def allocate(self) -> list[Tensor]:
        return [self.input.new_empty(product.output_shape(self.input, weight)) for weight in self.weights]

    def reference(self) -> list[Tensor]:
        return [
            F.linear(self.input, *pair).contiguous() for pair in zip(self.weights, self.biases, strict=True)
        ]

    def flops(self) -> int:
        return sum(product.flops(self.input, weight) for weight in self.weights)

    def kernels(self) -> set[Kernel]:
        return product.Product.of(self.input, self.weights).kernels()

    def launch(self, outputs: list[Tensor]) -> None:
        product.Product.of(self.input, self.weights).launch(
            [self.input] * len(outputs), self.weights, self.biases, outputs
        )


parallel_linear = register(ParallelLinear)
