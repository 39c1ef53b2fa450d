import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from encfuse.ops import checks, driver, lookahead
from encfuse.ops.kernel import Kernel, instance
from encfuse.ops.layout import ceil_div, dense, round_up
from encfuse.ops.op import register
from encfuse.ops.operand import PANEL_ROW_BYTES
from encfuse.ops.projections import Projecting, Projections
from encfuse.ops.window_attention import Params, WindowAttention
from encfuse.ops.windows import Windows

_HEAD_SIZE = 32
MAX_WIDTH = 256  # wider rows are no quicker fused
WINDOWS = (7, 8)  # those that fill a warpgroup
_WARPGROUP_BYTES = 2 * 64 * PANEL_ROW_BYTES
_SIDE_BYTES = 64 * PANEL_ROW_BYTES
_BIAS_BYTES = 64 * 64 * 2 + 1024  # a head's: of its scores, and of its projections


def _warpgroups(width: int) -> int:
    """As many as leave each the registers for its window's tokens."""
    return 4 if width <= 128 else 3


@functools.cache
def _specialise(dtype: torch.dtype, width: int, window: int, cosine: bool) -> Kernel:
    name = instance("WindowSelfAttention", dtype, width, window, _warpgroups(width), cosine)
    return Kernel("window_self_attention.cuh", name, Params)


class _Plan(NamedTuple):
    time: float
    heads_in_block: int
    walkers: int
    shared_bytes: int


def _plans(width: int, heads: int, windows: int, multiprocessors: int) -> Iterator[_Plan]:
    """Time is counted in heads of a window. Loading its tokens costs in proportion to their width."""
    warpgroups, head_bytes = (
        _warpgroups(width),
        3 * _HEAD_SIZE * round_up(2 * width, PANEL_ROW_BYTES) + _BIAS_BYTES,
    )
    for count in range(1, heads + 1):
        shared_bytes = _SIDE_BYTES + warpgroups * _WARPGROUP_BYTES + count * head_bytes
        if heads % count == 0 and shared_bytes <= driver.MAX_SHARED_BYTES:
            walkers = min(max(multiprocessors * count // heads, 1), windows)
            time = ceil_div(windows, walkers * warpgroups) * (count + width / 192) + count / 2
            yield _Plan(time, count, walkers, max(shared_bytes, driver.EXCLUSIVE_SHARED_BYTES))


@dataclass
class WindowSelfAttention(Projecting[Tensor, WindowAttention]):
    """`window_attention` of the projections of `input`, which is padded with zeros.

    `weights` are those of Q, K and V, or one that holds all three, and `biases` go with them.
    """

    input: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    bias_table: Tensor
    bias_index: Tensor
    height: int
    width: int
    window: int
    shift: Sequence[int]
    scale: float | None = None
    mask_value: float = -100.0
    cosine: bool = False
    head_scales: Tensor | None = None

    def _projections(self) -> Projections:
        return Projections(self.input, self.weights, self.biases)

    def _attention(self, projected: Sequence[Tensor]) -> WindowAttention:
        (query, key, value), (of_query, of_key, of_value) = projected, self._projections().split().biases
        geometry = self.height, self.width, self.window, self.shift
        return WindowAttention(
            *(query, key, value, self.bias_table, self.bias_index, *geometry, self.scale, self.mask_value),
            *(of_query, of_key, of_value, self.cosine, self.head_scales),
        )

    def _pairs(self) -> int:
        windows = Windows(self.height, self.width, self.window, (0, 0))
        return self.input.shape[0] * windows.count * self.window**4

    def check(self) -> None:
        checks.image_tokens("input", self.input, self.height, self.width)
        self._projections().check()
        self._described_attention().check()

    def allocate(self) -> Tensor:
        return self._projections().allocate_one()

    def reference(self) -> Tensor:
        return self._attention(self._projections().reference()).reference()

    def may_be_one_kernel(self) -> bool:
        width, channels = int(self.input.shape[-1]), self._projections().channels()
        is_narrow = self.input.element_size() == 2 and width <= MAX_WIDTH and width % 32 == 0
        return is_narrow and self.window in WINDOWS and channels == _HEAD_SIZE * self.bias_table.shape[1]

    def _kernel(self) -> Kernel:
        return _specialise(self.input.dtype, int(self.input.shape[-1]), self.window, self.cosine)

    def kernels(self) -> set[Kernel]:
        if self.may_be_one_kernel():
            return {self._kernel(), self._described_attention().gather_kernel()}
        return self._separate_kernels()

    def launch(self, outputs: Tensor) -> None:
        if not self.may_be_one_kernel():
            self._attention(self._projections().launch()).launch(outputs)
            return
        weights = [dense(weight) for weight in self._projections().split().weights]
        attention, heads = self._described_attention(), self.bias_table.shape[1]
        sizes = self.input.shape[-1], heads, attention.window_count(), driver.multiprocessors(outputs.device)
        plan = min(_plans(*sizes))
        attention.launch_kernel(
            self._kernel(),
            (plan.walkers * heads // plan.heads_in_block, plan.shared_bytes),
            [self.input],
            outputs,
            plan.walkers,
            _warpgroups(self.input.shape[-1]),
            heads_in_block=plan.heads_in_block,
            weights=tuple(map(driver.address, weights)),
            weights_are_ready=lookahead.are_ready(*self.weights, *self.biases),
        )


window_self_attention = register(WindowSelfAttention)
