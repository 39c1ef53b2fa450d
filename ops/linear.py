import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import checks, product
from encfuse.ops.kernel import Kernel
from encfuse.ops.op import Op, register


@dataclass
class Linear(Op[Tensor]):
    """`activation(input @ weight.T + bias) * gain + residual`.

    `activation` is "none", "relu", "silu", "quick_gelu", "gelu_tanh" or "gelu". An fp32 `residual` gives an
    fp32 result. `gain` (outputs) needs a residual, and has its dtype. With `scales`, `input` is FP8 from
    `quantise` or an op whose name ends so, and so is the product.

    `live_rows`, here and in other ops, is an int32 count on the device. Result rows past it hold no value.
    """

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    activation: str = "none"
    residual: Tensor | None = None
    scales: Tensor | None = None
    live_rows: Tensor | None = None
    gain: Tensor | None = None

    def check(self) -> None:
        checks.live_rows(self.live_rows, self.input)
        product.check_operands(self.input, self.weight, self.bias, self.residual, self.scales)
        checks.one_of("activation", self.activation, product.ACTIVATIONS)
        if self.residual is not None:
            checks.operand("gain", self.gain, self.weight.shape[:1], self.residual)
        elif self.gain is not None:
            raise ValueError("`gain` needs a `residual`")

    def check_kernel(self) -> None:
        product.check_kernel(self.input, self.weight, self.scales)

    def result_dtype(self) -> torch.dtype:
        return (self.weight if self.residual is None else self.residual).dtype

    def allocate(self) -> Tensor:
        return self.input.new_empty(product.output_shape(self.input, self.weight), dtype=self.result_dtype())

    def reference(self) -> Tensor:
        projected = product.reference(self.input, self.weight, self.bias, self.scales)
        output = product.ACTIVATIONS[self.activation](projected).to(self.result_dtype())
        output = output if self.gain is None else output * self.gain
        return (output if self.residual is None else output + self.residual).contiguous()

    def flops(self) -> int:
        return product.flops(self.input, self.weight)

    def as_product(self) -> product.Product:
        combine = "nothing" if self.residual is None else "add" if self.gain is None else "gain_add"
        plain = product.Product.of(
            self.input, [self.weight], self.activation, combine, self.scales, self.live_rows
        )
        return dataclasses.replace(plain, dtype=self.result_dtype())

    def kernels(self) -> set[Kernel]:
        return self.as_product().kernels()

    def launch(self, outputs: Tensor) -> None:
        self.as_product().launch(
            [self.input], [self.weight], [self.bias], [outputs], self.residual, gain=self.gain
        )


linear = register(Linear)
