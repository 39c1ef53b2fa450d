import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from encfuse.ops import checks, driver
from encfuse.ops.kernel import Divisor, Float, Int, Kernel, Pointer, divisor, instance, parameters
from encfuse.ops.layout import ceil_div, dense
from encfuse.ops.op import Op, register

_COLUMNS_PER_BLOCK = 256
_Params = parameters(
    input=Pointer,
    index=Pointer,
    ignored=Pointer,
    output=Pointer,
    pools=Divisor,
    column_runs=Divisor,
    tokens=Int,
    width=Int,
    scale=Float,
)


@functools.cache
def _specialise(dtype: torch.dtype) -> Kernel:
    return Kernel("pool_tokens.cuh", instance("PoolTokens", dtype), _Params)


@dataclass
class PoolTokens(Op[Tensor]):
    """`output[b, p] = scale * sum(input[b, t] for each t with index[b, t] == p and not ignored[b, t])`."""

    input: Tensor
    index: Tensor
    pools: int
    scale: float = 1.0
    ignored: Tensor | None = None

    def check(self) -> None:
        checks.floating("input", self.input)
        checks.dimensions("input", self.input, "batch", "tokens", "width")
        checks.typed("index", self.index, self.input.shape[:2], [torch.int64], self.input)
        checks.typed("ignored", self.ignored, self.input.shape[:2], [torch.bool], self.input)
        if self.pools < 1:
            raise ValueError(f"`pools` must be positive, not {self.pools}")

    def _column_runs(self) -> int:
        return ceil_div(self.input.shape[2], _COLUMNS_PER_BLOCK)

    def check_kernel(self) -> None:
        checks.kernel_dtype("input", self.input.dtype)
        checks.kernel_width("the width of `input`", self.input.shape[2])
        checks.kernel_rows("input", self.input.shape[1])
        checks.kernel_rows("pools", self.input.shape[0] * self.pools * self._column_runs())

    def allocate(self) -> Tensor:
        return self.input.new_empty(self.input.shape[0], self.pools, self.input.shape[2])

    def reference(self) -> Tensor:
        wide = self.input.to(torch.promote_types(self.input.dtype, torch.float32))
        if self.ignored is not None:
            wide = wide.masked_fill(self.ignored[..., None], 0)
        return (F.one_hot(self.index, self.pools).to(wide.dtype).mT @ wide * self.scale).to(self.input.dtype)

    def flops(self) -> int:
        """Of the one-hot product that it stands for."""
        return 2 * self.input.numel() * self.pools

    def kernels(self) -> set[Kernel]:
        return {_specialise(self.input.dtype)}

    def launch(self, outputs: Tensor) -> None:
        (batch, tokens, width), runs = self.input.shape, self._column_runs()
        operands = [dense(x) for x in (self.input, self.index, self.ignored, outputs)]
        params = _Params(
            *map(driver.address, operands), divisor(self.pools), divisor(runs), tokens, width, self.scale
        )
        driver.launch(_specialise(outputs.dtype), params, outputs.device, batch * self.pools * runs)


pool_tokens = register(PoolTokens)
