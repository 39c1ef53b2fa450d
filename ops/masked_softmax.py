import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import checks, driver
from encfuse.ops.kernel import Divisor, Float, Int, Kernel, Long, Pointer, divisor, instance, parameters
from encfuse.ops.layout import ceil_div, is_symbolic, row_count
from encfuse.ops.op import Op, register

_THREADS, _HELD = 128, 10
_LANES = (8, 32)  # that share a row
_Params = parameters(
    scores=Pointer,
    mask=Pointer,
    output=Pointer,
    mask_strides=Long * 4,
    heads=Divisor,
    queries=Divisor,
    rows=Int,
    length=Int,
    scale=Float,
)


@functools.cache
def _specialise(dtype: torch.dtype, mask_dtype: torch.dtype, lanes: int) -> Kernel:
    return Kernel("masked_softmax.cuh", instance("MaskedSoftmax", dtype, mask_dtype, lanes), _Params)


@dataclass
class MaskedSoftmax(Op[Tensor]):
    """`softmax(scores * scale + mask)` over the last dimension. `mask` broadcasts to `scores`."""

    scores: Tensor
    mask: Tensor | None = None
    scale: float = 1.0

    def check(self) -> None:
        checks.floating("scores", self.scores, min_dims=1)
        checks.additive("mask", self.mask, self.scores.shape, self.scores)

    def check_kernel(self) -> None:
        checks.kernel_dtype("scores", self.scores.dtype)
        checks.kernel_rows("scores", row_count(self.scores))
        if self.scores.shape[-1] > checks.MAX_ROWS:
            raise checks.Unsupported(f"the rows of `scores` are longer than {checks.MAX_ROWS}")

    def allocate(self) -> Tensor:
        return self.scores.new_empty(self.scores.shape)

    def reference(self) -> Tensor:
        logits = self.scores * self.scale
        if self.mask is not None:
            logits = logits + self.mask
        return logits.softmax(-1).to(self.scores.dtype).contiguous()

    def _lanes(self) -> int:
        return _LANES[self.scores.shape[-1] > _LANES[0] * _HELD]

    def _kernel(self, lanes: int) -> Kernel:
        return _specialise(self.scores.dtype, (self.scores if self.mask is None else self.mask).dtype, lanes)

    def kernels(self) -> set[Kernel]:
        return set(map(self._kernel, _LANES if is_symbolic(self.scores.shape[-1]) else [self._lanes()]))

    def launch(self, outputs: Tensor) -> None:
        scores = self.scores.contiguous()
        *batch, heads, queries, length = (1, 1, *scores.shape)
        mask = self.mask
        if mask is not None:
            mask = mask.expand(scores.shape).reshape(math.prod(batch), heads, queries, length)
        params = _Params(
            *map(driver.address, (scores, mask, outputs)),
            mask_strides=() if mask is None else mask.stride(),
            rows=row_count(scores),
            heads=divisor(heads),
            queries=divisor(queries),
            length=length,
            scale=self.scale,
        )
        blocks = ceil_div(row_count(scores), _THREADS // self._lanes())
        driver.launch(self._kernel(self._lanes()), params, scores.device, blocks)


masked_softmax = register(MaskedSoftmax)
