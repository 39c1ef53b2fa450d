import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import checks, fp8, product
from encfuse.ops.kernel import Kernel
from encfuse.ops.layout import ceil_div
from encfuse.ops.op import Op, register

_BLOCK = max(fp8.BLOCKS)


@dataclass
class LinearQuantise(Op[tuple[Tensor, Tensor]]):
    """An MLP's hidden layer in FP8: `activation(input @ weights[0].T + biases[0])`, times a second projection
    if there are two weights.

    Returns E4M3 values and a scale for each 128 channels of a row, which `linear` takes. With `scales`,
    `input` is FP8 too.
    """

    input: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    activation: str = "none"
    scales: Tensor | None = None
    live_rows: Tensor | None = None

    def check(self) -> None:
        checks.live_rows(self.live_rows, self.input)
        product.check_parallel([self.input], self.weights, self.biases, (1, 2), self.scales)
        checks.one_of("activation", self.activation, product.ACTIVATIONS)

    def check_kernel(self) -> None:
        product.check_kernel(self.input, self.weights[0], self.scales)
        fp8.check_narrow("weights[0]", self.weights[0])
        columns = self.weights[0].shape[0]
        checks.kernel_width("the number of rows of `weights[0]`", columns, multiple=fp8.WIDTH_MULTIPLE)

    def allocate(self) -> tuple[Tensor, Tensor]:
        shape = product.output_shape(self.input, self.weights[0])
        return fp8.allocate(self.input, shape, ceil_div(shape[-1], _BLOCK))

    def unrounded(self) -> Tensor:
        wide = torch.promote_types(self.weights[0].dtype, torch.float32)  # the kernel rounds only once
        input = self.input.to(wide) if self.scales is None else self.input
        gate, *up = (
            product.reference(input, weight.to(wide), None if bias is None else bias.to(wide), self.scales)
            for weight, bias in zip(self.weights, self.biases, strict=True)
        )
        hidden = product.ACTIVATIONS[self.activation](gate)
        return hidden * up[0] if up else hidden

    def reference(self) -> tuple[Tensor, Tensor]:
        return fp8.quantise_blocks(self.unrounded(), _BLOCK)

    def flops(self) -> int:
        return sum(product.flops(self.input, weight) for weight in self.weights)

    def _product(self) -> product.Product:
        gated = len(self.weights) == 2
        combine = "gate" if gated else "nothing"
        plain = product.Product.of(
            self.input, self.weights[:1], self.activation, combine, self.scales, self.live_rows
        )
        return dataclasses.replace(
            plain, shape=dataclasses.replace(plain.shape, weights_in_tile=1 + gated, quantises=True)
        )

    def kernels(self) -> set[Kernel]:
        return self._product().kernels()

    def launch(self, outputs: tuple[Tensor, Tensor]) -> None:
        values, scales = outputs
        self._product().launch(
            [self.input], self.weights, self.biases, [values], output_scales=scales.data_ptr()
        )


linear_quantise = register(LinearQuantise)
