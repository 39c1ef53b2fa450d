from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from encfuse.ops import checks, product
from encfuse.ops.kernel import Kernel
from encfuse.ops.op import Op, register


@dataclass
class ParallelLinear(Op[list[Tensor]]):
    """`input @ weight.T + bias` for up to three weights of one shape, such as Q, K and V, in one launch."""

    input: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]

    def check(self) -> None:
        if not 1 <= len(self.weights) <= product.MAX_PRODUCTS:
            raise ValueError(
                f"`weights` must hold 1 to {product.MAX_PRODUCTS} tensors, not {len(self.weights)}"
            )
        if len(self.biases) != len(self.weights):
            raise ValueError(f"`biases` must hold {len(self.weights)} entries, not {len(self.biases)}")
        checks.floating("input", self.input, min_dims=1)
        checks.dimensions("weights[0]", self.weights[0], "outputs", "inputs")
        shape = (self.weights[0].shape[0], self.input.shape[-1])
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            checks.operand(f"weights[{index}]", weight, shape, self.input)
            checks.operand(f"biases[{index}]", bias, shape[:1], self.input)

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
        product.Product.of(self.input, self.weights).launch(self.input, self.weights, self.biases, outputs)


parallel_linear = register(ParallelLinear)
