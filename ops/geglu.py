from dataclasses import dataclass

from torch import Tensor

from encfuse.ops import checks, elementwise, product
from encfuse.ops.kernel import Kernel
from encfuse.ops.op import Op, register

_ACTIVATIONS = {"tanh": "gelu_tanh", "none": "gelu"}


@dataclass
class Geglu(Op[Tensor]):
    """`value * gelu(gate)`, where the last dimension is values and then gates."""

    input: Tensor
    approximate: str = "tanh"

    def check(self) -> None:
        checks.floating("input", self.input, min_dims=1)
        checks.one_of("approximate", self.approximate, _ACTIVATIONS)
        if self.input.shape[-1] % 2:
            raise ValueError(f"the last dimension of `input` must be even, not {self.input.shape[-1]}")

    def check_kernel(self) -> None:
        checks.kernel_dtype("input", self.input.dtype)

    def allocate(self) -> Tensor:
        return self.input.new_empty(*self.input.shape[:-1], self.input.shape[-1] // 2)

    def reference(self) -> Tensor:
        half = self.input.shape[-1] // 2
        gate = product.ACTIVATIONS[_ACTIVATIONS[self.approximate]](self.input[..., half:])
        return (self.input[..., :half] * gate).contiguous()

    def kernels(self) -> set[Kernel]:
        return {elementwise.kernel(self.input.dtype, _ACTIVATIONS[self.approximate], gated=True)}

    def launch(self, outputs: Tensor) -> None:
        elementwise.launch(self.input, outputs, _ACTIVATIONS[self.approximate], gated=True)


geglu = register(Geglu)
