import dataclasses
import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from encfuse.ops import attention_tiles, bounds, checks, driver
from encfuse.ops.kernel import (
    Bounds,
    Divisor,
    Float,
    Int,
    Kernel,
    Long,
    Pointer,
    TensorMap,
    divisor,
    instance,
    parameters,
)
from encfuse.ops.layout import aligned_rows, ceil_div, dense, is_symbolic
from encfuse.ops.op import Op, register
from encfuse.ops.operand import WARP_ROWS, Operand

EMPTY_ROWS = ("zero", "mean", "nan")
KEY_MASK_TYPES = (torch.bool, torch.uint8, torch.int32, torch.int64)
MAX_HEAD_SIZE = 128

_Params = parameters(
    query=TensorMap,
    key=TensorMap,
    value=TensorMap,
    output=Pointer,
    key_mask=Pointer,
    bias=Pointer,
    values=Pointer,
    bounds=Bounds,
    key_mask_strides=Long * 2,
    bias_strides=Long * 4,
    value_strides=Long * 3,
    groups=Divisor,
    heads=Divisor,
    queries=Int,
    keys=Int,
    items=Int,
    group_tiles=Int,
    stages=Int,
    causal=Int,
    empty_rows=Int,
    scale=Float,
    offsets=Pointer,
    scales=Pointer,
)


@functools.cache
def _specialise(
    operand: Operand,
    output: torch.dtype,
    head: attention_tiles.Head,
    tiling: attention_tiles.Tiling,
    key_mask: torch.dtype | None,
    bias: torch.dtype | None,
) -> Kernel:
    sizes = (head.size, tiling.keys, tiling.warpgroups, tiling.splits_keys)
    name = instance("Attention", operand, output, *sizes, key_mask, bias, head.is_packed)
    return Kernel("attention.cuh", name, _Params)


def heads_adjacent(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).contiguous().transpose(1, 2)


def _evenly_spaced(heads: Tensor) -> Tensor:
    """With one stride from each token to the next, across sequences too."""
    batch, count, length, size = heads.shape
    rows = aligned_rows(heads.transpose(1, 2).flatten(0, 1))
    step, across = rows.stride(0) if len(rows) > 1 else size, rows.stride(1)
    return rows.as_strided((batch, count, length, size), (length * step, across, step, 1))


@dataclass
class Attending[R](Op[R]):
    """The arguments and the kernel of attention, whatever the type of its result."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float | None = None
    causal: bool = False
    key_mask: Tensor | None = None
    bias: Tensor | None = None
    empty_rows: str = "zero"
    lower: Tensor | None = None
    upper: Tensor | None = None
    offsets: Tensor | None = None

    def _scores_shape(self) -> tuple[int, int, int, int]:
        batch, heads, queries, _ = self.query.shape
        return batch, heads, queries, self.key.shape[2]

    def check(self) -> None:
        checks.floating("query", self.query)
        checks.dimensions("query", self.query, "batch", "heads", "queries", "head size")
        checks.dimensions("key", self.key, "batch", "heads", "keys", "head size")
        batch, heads, _, keys = self._scores_shape()
        checks.operand("key", self.key, (batch, heads, keys, self.query.shape[3]), self.query)
        checks.operand("value", self.value, self.key.shape, self.query)
        checks.additive("bias", self.bias, self._scores_shape(), self.query)
        checks.operand("lower", self.lower, (), self.query)
        checks.operand("upper", self.upper, (), self.query)
        checks.one_of("empty_rows", self.empty_rows, EMPTY_ROWS)
        checks.typed("key_mask", self.key_mask, (batch, keys), KEY_MASK_TYPES, self.query)
        if self.offsets is not None:
            checks.typed("offsets", self.offsets, (batch + 1,), [torch.int32], self.query)
            checks.operand("key", self.key, self.query.shape, self.query)

    def check_kernel(self) -> None:
        checks.kernel_dtype("query", self.query.dtype)
        checks.kernel_width("the head size of `query`", self.query.shape[3], MAX_HEAD_SIZE)
        checks.kernel_rows("query", math.prod(self.query.shape[:3]))
        checks.kernel_rows("key", self.key.shape[2])
        if self.key.shape[2] == 0 and self.query.numel() > 0:
            raise checks.Unsupported("`key` is empty; the kernel needs at least one key")
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise checks.Unsupported(f"`scale` is {self.scale}; the kernel takes positive scales")

    def result_dtype(self) -> torch.dtype:
        return self.query.dtype

    def _allocate(self, size: int, dtype: torch.dtype) -> Tensor:
        batch, heads, queries, _ = self.query.shape
        strides = queries * heads * size, size, heads * size, 1
        return self.query.new_empty_strided((batch, heads, queries, size), strides, dtype=dtype)

    def _additive_mask(self) -> Tensor | None:
        if self.key_mask is None and self.bias is None:
            return None
        _, _, queries, keys = self._scores_shape()
        mask = self.query.new_zeros(1, 1, queries, keys)
        if self.causal:
            mask = mask + torch.full_like(mask, -math.inf).triu(1)
        if self.bias is not None:
            mask = mask + self.bias
        if self.key_mask is not None:
            mask = torch.where(self.key_mask[:, None, None, :] != 0, mask, -math.inf)
        return mask

    def _attended(self) -> Tensor:
        if not self.query.numel():  # cuDNN's attention returns None
            return self._allocate(self.query.shape[3], self.query.dtype)
        if self.offsets is not None:
            return self._packed_reference(self.offsets)
        mask = self._additive_mask()
        if mask is None:
            output = F.scaled_dot_product_attention(
                self.query, self.key, self.value, is_causal=self.causal, scale=self.scale
            )
        else:
            empty = (mask == -math.inf).all(-1, keepdim=True)
            query, key, value = (x.to(mask.dtype) for x in (self.query, self.key, self.value))
            output = F.scaled_dot_product_attention(
                query, key, value, mask.masked_fill(empty, 0), scale=self.scale
            )
            if self.empty_rows == "mean":
                output = torch.where(empty, value.mean(2, keepdim=True), output)
            else:
                output = output.masked_fill(empty, 0 if self.empty_rows == "zero" else math.nan)
        return heads_adjacent(bounds.clip(output.to(self.query.dtype), self.lower, self.upper))

    def _packed_reference(self, offsets: Tensor) -> Tensor:
        batch, _, length, _ = self.query.shape
        rows = torch.arange(batch * length, device=offsets.device).view(batch, length)
        places = offsets[:-1, None] + rows[:1]
        is_live = places < offsets[1:, None]

        def gather(heads: Tensor, index: Tensor) -> Tensor:
            return heads.transpose(1, 2).flatten(0, 1)[index.clamp(0, batch * length - 1)].transpose(1, 2)

        query, key, value = (
            gather(x, places).where(is_live[:, None, :, None], 0) for x in (self.query, self.key, self.value)
        )
        mask = is_live if self.key_mask is None else is_live & (self.key_mask != 0)
        mean = value.sum(2, keepdim=True, dtype=torch.promote_types(value.dtype, torch.float32))
        mean = mean / is_live.sum(1).clamp(min=1)[:, None, None, None]
        # Keys past the end are hidden, and give their sequence's mean to a row that averages all values.
        value = value.where(is_live[:, None, :, None], mean.to(value.dtype))
        whole = dataclasses.replace(self, query=query, key=key, value=value, key_mask=mask, offsets=None)
        owners = torch.searchsorted(offsets[1:-1].long(), rows, right=True)
        return gather(whole._attended(), owners * length + rows - offsets[owners])

    def flops(self) -> int:
        return 4 * self.query.numel() * self.key.shape[2]

    def _head(self) -> attention_tiles.Head:
        return attention_tiles.Head(
            int(self.query.shape[3]), self.query.element_size(), self.offsets is not None
        )

    def _plan(self) -> attention_tiles.Plan:
        batch, heads, queries, keys = self._scores_shape()
        multiprocessors = driver.multiprocessors(self.query.device)
        return attention_tiles.choose(batch * heads, queries, keys, self._head(), multiprocessors)

    def _kernel(self, tiling: attention_tiles.Tiling) -> Kernel:
        key_mask, bias = (None if mask is None else mask.dtype for mask in (self.key_mask, self.bias))
        return _specialise(
            Operand.of(self.query.dtype), self.result_dtype(), self._head(), tiling, key_mask, bias
        )

    def kernels(self) -> set[Kernel]:
        if is_symbolic(*self.query.shape, self.key.shape[2]):
            return set(map(self._kernel, attention_tiles.menu(self._head())))
        return {self._kernel(self._plan().tiling)} if self.query.numel() else set()

    def launch_into(self, output: Tensor, scales: Tensor | None = None) -> None:
        plan, operand = self._plan(), Operand.of(self.query.dtype)
        arrange, panel_map = (
            (aligned_rows, driver.panel_map)
            if self.offsets is None
            else (_evenly_spaced, driver.packed_panel_map)
        )
        query, key, value = map(arrange, (self.query, self.key, self.value))
        offsets = dense(self.offsets)
        _, heads, queries, keys = shape = self._scores_shape()
        params = _Params(
            panel_map(
                query, (WARP_ROWS if query.element_size() == 4 else attention_tiles.QUERY_ROWS,), operand
            ),
            panel_map(key, (plan.tiling.keys,), operand),
            panel_map(value, (plan.tiling.keys,), operand),
            *map(driver.address, (output, self.key_mask, self.bias, value)),
            bounds=(driver.address(self.lower), driver.address(self.upper)),
            key_mask_strides=() if self.key_mask is None else self.key_mask.stride(),
            bias_strides=() if self.bias is None else self.bias.expand(shape).stride(),
            value_strides=value.stride()[:3],
            groups=divisor(ceil_div(queries, plan.group_tiles * attention_tiles.QUERY_ROWS)),
            heads=divisor(heads),
            queries=queries,
            keys=keys,
            items=plan.items,
            group_tiles=plan.group_tiles,
            stages=plan.stages,
            causal=self.causal,
            empty_rows=EMPTY_ROWS.index(self.empty_rows),
            scale=query.shape[3] ** -0.5 if self.scale is None else self.scale,
            offsets=driver.address(offsets),
            scales=driver.address(scales),
        )
        driver.launch(self._kernel(plan.tiling), params, query.device, plan.blocks, plan.shared_bytes)


class Attention(Attending[Tensor]):
    """`softmax(scale * query @ key.T + bias) @ value`, on tensors of shape (batch, heads, length, head size).

    `scale` defaults to `head size ** -0.5`. `causal` hides later keys, and `key_mask` (batch, keys) those at
    which it is zero. A query that is left with no key returns what `empty_rows` names: "zero", the "mean" of
    all values, or "nan". The result is clipped to `lower` and `upper`, if given, and its heads are
    adjacent in memory, as an output projection wants them.

    With `offsets`, int32 (batch + 1) from 0, sequences are packed: the tokens of sequence `b` are rows
    `offsets[b]` to `offsets[b + 1]` of the batch * length. Masks and bias stay where they are, and result
    rows past the last offset hold no value.
    """

    def allocate(self) -> Tensor:
        return self._allocate(self.query.shape[3], self.query.dtype)

    def reference(self) -> Tensor:
        return self._attended()

    def launch(self, outputs: Tensor) -> None:
        self.launch_into(outputs)


attention = register(Attention)
