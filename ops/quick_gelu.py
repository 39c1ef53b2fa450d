import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import checks, driver, product
from encfuse.ops.kernel import Kernel, Long, Pointer, instance, parameters
from encfuse.ops.layout import ceil_div, dense
from encfuse.ops.op import Op, register

_ELEMENTS_PER_BLOCK = 256 * 8
_Params = parameters(input=Pointer, output=Pointer, size=Long)


@functools.cache
def _specialise(dtype: torch.dtype) -> Kernel:
    return Kernel("quick_gelu.cuh", instance("QuickGelu", dtype), _Params)


@dataclass
class QuickGelu(Op[Tensor]):
    """`input * sigmoid(1.702 * input)`."""

    input: Tensor

    def check(self) -> None:
        checks.floating("input", self.input)

    def check_kernel(self) -> None:
        checks.kernel_dtype("input", self.input, checks.FLOAT_TYPES)

    def allocate(self) -> Tensor:
        return self.input.new_empty(self.input.shape)

    def reference(self) -> Tensor:
        return product.ACTIVATIONS["quick_gelu"](self.input).contiguous()

    def kernels(self) -> set[Kernel]:
        return {_specialise(self.input.dtype)}

    def launch(self, outputs: Tensor) -> None:
        input = dense(self.input)
        params = _Params(input=input.data_ptr(), output=outputs.data_ptr(), size=input.numel())
        driver.launch(
            _specialise(input.dtype), params, input.device, ceil_div(input.numel(), _ELEMENTS_PER_BLOCK)
        )


quick_gelu = register(QuickGelu)
