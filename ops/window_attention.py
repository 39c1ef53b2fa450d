import ctypes
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from encfuse.ops import checks, driver, lookahead
from encfuse.ops.kernel import Divisor, Float, Int, Kernel, Pointer, divisor, instance, parameters
from encfuse.ops.layout import ceil_div, dense, matrix, round_up, row_count
from encfuse.ops.op import Op, register
from encfuse.ops.operand import WARP_ROWS, Operand
from encfuse.ops.windows import Windows

MAX_HEAD_SIZE = 64
_MAX_TOKEN_STRIDE = 2**28
_MOST_WARPS = 10
_WARPS_PER_MULTIPROCESSOR = {2: 20, 4: 12}  # by element size; leaves each thread 96 or 168 registers


class _BiasSource(ctypes.Structure):
    _fields_ = (("table", Pointer), ("index", Pointer), ("entries", Int), ("heads", Int))


_GatherParams = parameters(bias=_BiasSource, gathered=Pointer, query_tiles=Int, bias_is_ready=Int)
Params = parameters(
    operands=Pointer * 3,
    paddings=Pointer * 3,
    output=Pointer,
    bias=_BiasSource,
    gathered_bias=Pointer,
    head_scales=Pointer,
    token_bytes=Int * 3,
    heads=Divisor,
    windows_across=Divisor,
    windows_down=Divisor,
    height=Int,
    width=Int,
    shift_down=Int,
    shift_across=Int,
    windows=Int,
    walkers=Int,
    bias_is_ready=Int,
    scale=Float,
    mask_value=Float,
    weights=Pointer * 3,
    weights_are_ready=Int,
    heads_in_block=Int,
)


class _Plan(NamedTuple):
    kernel: Kernel
    gather_kernel: Kernel
    steps: int
    warps: int
    slices: int
    blocks_per_sm: int
    shared_bytes: int


@functools.cache
def _plan(operand: Operand, head_size: int, window: int, cosine: bool) -> _Plan:
    """Cut a window's queries into the fewest slices whose bias fits on chip beside two stages."""
    steps = ceil_div(window**2, WARP_ROWS)
    row_bytes = operand.element_bytes * round_up(head_size, 16) + 16
    for slices in range(ceil_div(steps, _MOST_WARPS), min(steps, 64) + 1):
        warps = ceil_div(steps, slices)
        stage_bytes = (warps + 2 * steps) * WARP_ROWS * row_bytes
        shared_bytes = 2 * stage_bytes + warps * steps * operand.element_bytes * WARP_ROWS**2
        if shared_bytes <= driver.MAX_SHARED_BYTES:
            blocks = min(
                driver.blocks_that_fit(shared_bytes),
                _WARPS_PER_MULTIPROCESSOR[operand.element_bytes] // warps,
            )
            type_name = instance("WindowAttention", operand, head_size, window, warps, blocks, cosine)
            return _Plan(
                Kernel("window_attention.cuh", type_name, Params),
                Kernel(
                    "window_attention.cuh",
                    instance("GatherBias", instance("Stored", operand), window),
                    _GatherParams,
                ),
                steps,
                warps,
                ceil_div(steps, warps),
                blocks,
                shared_bytes,
            )
    raise checks.Unsupported(f"`window` is {window}; at head size {head_size} its keys do not fit on chip")


@dataclass
class WindowAttention(Op[Tensor]):
    """Swin's attention, on (batch, height * width, channels) or (batch, height, width, channels).

    The image is padded to whole windows with the tokens `*_padding` (channels; zeros by default), rolled back
    by `shift` (down, across), and cut into windows. A score is `scale * head_scales[head] * query . key +
    bias_table[bias_index[query, key], head]`, plus `mask_value` between tokens that only the roll has made
    neighbours. With `cosine`, queries and keys are first scaled to unit length.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    bias_table: Tensor
    bias_index: Tensor
    height: int
    width: int
    window: int
    shift: Sequence[int]
    scale: float | None = None
    mask_value: float = -100.0
    query_padding: Tensor | None = None
    key_padding: Tensor | None = None
    value_padding: Tensor | None = None
    cosine: bool = False
    head_scales: Tensor | None = None

    def _windows(self) -> Windows:
        return Windows(self.height, self.width, self.window, (self.shift[0], self.shift[1]))

    def _head_size(self) -> int:
        return int(self.query.shape[-1] // self.bias_table.shape[1])

    def window_count(self) -> int:
        return self.query.shape[0] * self._windows().count

    def _scale(self) -> float:
        return self._head_size() ** -0.5 if self.scale is None else self.scale

    def _paddings(self) -> tuple[Tensor | None, ...]:
        return self.query_padding, self.key_padding, self.value_padding

    def check(self) -> None:
        checks.image_tokens("query", self.query, self.height, self.width)
        checks.operand("key", self.key, self.query.shape, self.query)
        checks.operand("value", self.value, self.query.shape, self.query)
        checks.dimensions("bias_table", self.bias_table, "entries", "heads")
        checks.operand("bias_table", self.bias_table, self.bias_table.shape, self.query)
        channels, heads = self.query.shape[-1], self.bias_table.shape[1]
        if not self.bias_table.numel() or channels % heads:
            raise ValueError(
                f"`bias_table` of shape {tuple(self.bias_table.shape)} does not divide {channels} channels"
            )
        if len(self.shift) != 2 or not all(0 <= shift < self.window for shift in self.shift):
            raise ValueError(f"`shift` must be two numbers below `window`, {self.window}, not {self.shift}")
        if self.bias_index.dtype != torch.int64 or self.bias_index.numel() != self.window**4:
            raise ValueError(
                f"`bias_index` must hold {self.window**4} torch.int64 entries, one for each pair of tokens"
            )
        checks.on_device("bias_index", self.bias_index, self.query)
        for name, padding in zip(("query", "key", "value"), self._paddings(), strict=True):
            checks.operand(f"{name}_padding", padding, (channels,), self.query)
        checks.operand("head_scales", self.head_scales, (heads,), self.query)

    def _plan(self) -> _Plan:
        return _plan(Operand.of(self.query.dtype), self._head_size(), self.window, self.cosine)

    def check_kernel(self) -> None:
        checks.kernel_dtype("query", self.query.dtype)
        checks.kernel_width("the head size of `query`", self._head_size(), MAX_HEAD_SIZE)
        checks.kernel_rows("query", row_count(self.query))
        checks.kernel_rows("bias_table", self.bias_table.numel())
        self._plan()

    def allocate(self) -> Tensor:
        return self.query.new_empty(self.query.shape)

    def reference(self) -> Tensor:
        windows, heads, tokens = self._windows(), self.bias_table.shape[1], self.window**2
        query, key, value = (
            windows.partition(x, padding).unflatten(-1, (heads, self._head_size())).transpose(2, 3)
            for x, padding in zip((self.query, self.key, self.value), self._paddings(), strict=True)
        )
        if self.cosine:  # in fp16 the epsilon would vanish
            wide = torch.promote_types(query.dtype, torch.float32)
            query, key = (F.normalize(x.to(wide), dim=-1).to(x.dtype) for x in (query, key))
        scores = query @ key.transpose(-1, -2) * self._scale()
        if self.head_scales is not None:
            scores = scores * self.head_scales[:, None, None]
        scores = scores + self.bias_table[self.bias_index.reshape(tokens, tokens)].permute(2, 0, 1)
        if any(self.shift):
            scores = torch.where(windows.seams(scores.device)[:, None], scores + self.mask_value, scores)
        merged = windows.merge((scores.softmax(-1) @ value).transpose(2, 3).flatten(3))
        return merged.reshape(self.query.shape).contiguous()

    def flops(self) -> int:
        return 4 * self.window_count() * self.window**4 * self.query.shape[-1]

    def gather_kernel(self) -> Kernel:
        return self._plan().gather_kernel

    def kernels(self) -> set[Kernel]:
        return {self._plan().kernel, self.gather_kernel()}

    def _gather(self, bias: _BiasSource, is_ready: bool) -> Tensor:
        plan, query_tiles = self._plan(), self._plan().slices * self._plan().warps
        gathered = driver.scratch(self.query, (bias.heads * query_tiles * plan.steps, WARP_ROWS**2))
        params = _GatherParams(bias, gathered.data_ptr(), query_tiles, is_ready)
        driver.launch(plan.gather_kernel, params, gathered.device, len(gathered))
        return gathered

    def launch(self, outputs: Tensor) -> None:
        plan, count = self._plan(), self.window_count()
        blocks_per_walker = self.bias_table.shape[1] * plan.slices
        room = driver.multiprocessors(outputs.device) * plan.blocks_per_sm
        walkers = min(max(room // blocks_per_walker, 1), count)
        grid = walkers * blocks_per_walker, plan.shared_bytes
        self.launch_kernel(plan.kernel, grid, [self.query, self.key, self.value], outputs, walkers)

    def launch_kernel(
        self,
        kernel: Kernel,
        grid: tuple[int, int],
        operands: list[Tensor],
        outputs: Tensor,
        walkers: int,
        windows_at_once: int = 1,
        **more_fields: Any,
    ) -> None:
        """`grid` is the blocks and their shared bytes. `walkers` blocks serve each slice of a head."""
        windows, count = self._windows(), self.window_count()
        operands = [x if x.stride(0) <= _MAX_TOKEN_STRIDE else x.contiguous() for x in map(matrix, operands)]
        paddings = [dense(x) for x in self._paddings()]
        table, index, head_scales = dense(self.bias_table), dense(self.bias_index), dense(self.head_scales)
        bias = _BiasSource(table.data_ptr(), index.data_ptr(), *table.shape)
        is_ready = lookahead.are_ready(table, index)
        # Blocks with one window each have time to gather while the projections still run.
        gathered = None if walkers * windows_at_once >= count else self._gather(bias, is_ready)
        params = Params(
            tuple(map(driver.address, operands)),
            tuple(map(driver.address, paddings)),
            outputs.data_ptr(),
            bias,
            *map(driver.address, (gathered, head_scales)),
            token_bytes=tuple(x.stride(0) * x.element_size() for x in operands),
            heads=divisor(table.shape[1]),
            windows_across=divisor(windows.across),
            windows_down=divisor(windows.down),
            height=self.height,
            width=self.width,
            shift_down=self.shift[0],
            shift_across=self.shift[1],
            windows=count,
            walkers=walkers,
            bias_is_ready=gathered is None and is_ready,
            scale=self._scale(),
            mask_value=max(self.mask_value, torch.finfo(table.dtype).min / 2),  # it is multiplied by zeros
            **more_fields,
        )
        driver.launch(kernel, params, outputs.device, *grid)


window_attention = register(WindowAttention)
