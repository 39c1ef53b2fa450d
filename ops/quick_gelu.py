from dataclasses import dataclass

from torch import Tensor

from encfuse.ops import checks, elementwise, product
from encfuse.ops.kernel import Kernel
from encfuse.ops.op import Op, register


@dataclass
class QuickGelu(Op[Tensor]):
    """`input * sigmoid(1.702 * input)`."""

    input: Tensor

    def check(self) -> None:
        checks.floating("input", self.input)

    def check_kernel(self) -> None:
        checks.kernel_dtype("input", self.input.dtype)

    def allocate(self) -> Tensor:
        return self.input.new_empty(self.input.shape)

    def reference(self) -> Tensor:
        return product.ACTIVATIONS["quick_gelu"](self.input).contiguous()

    def kernels(self) -> set[Kernel]:
        return {elementwise.kernel(self.input.dtype, "quick_gelu", gated=False)}

    def launch(self, outputs: Tensor) -> None:
        elementwise.launch(self.input, outputs, "quick_gelu", gated=False)


quick_gelu = register(QuickGelu)
