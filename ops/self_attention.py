import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from encfuse.ops import checks, driver, product, tiles
from encfuse.ops.attention import EMPTY_ROWS, Attending, Attention
from encfuse.ops.kernel import Kernel
from encfuse.ops.layout import is_symbolic, round_up, row_count
from encfuse.ops.op import register
from encfuse.ops.projections import Projecting, Projections

# The share of the waves' rows that must be tokens, by teams. A second team hides the attention.
_LEAST_FILLING = {1: 0.85, 2: 0.55}


def heads_joined(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)


@dataclass
class SelfAttending[R](Projecting[R, Attending[R]]):
    """The arguments and the kernels of self-attention, whatever the type of its result."""

    input: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    heads: int
    scale: float | None = None
    causal: bool = False
    key_mask: Tensor | None = None
    empty_rows: str = "zero"
    scales: Tensor | None = None

    def _projections(self) -> Projections:
        return Projections(self.input, self.weights, self.biases, self.scales)

    def _attention_arguments(self, projected: Sequence[Tensor]) -> tuple[Any, ...]:
        return *map(self._in_heads, projected), self.scale, self.causal, self.key_mask, None, self.empty_rows

    def _pairs(self) -> int:
        return row_count(self.input) * self.input.shape[1]

    def _in_heads(self, tokens: Tensor) -> Tensor:
        return torch.unflatten(tokens, 2, (self.heads, tokens.shape[2] // self.heads)).transpose(1, 2)

    def check(self) -> None:
        checks.dimensions("input", self.input, "batch", "length", "width")
        self._projections().check()
        if self.heads < 1 or self._projections().channels() % self.heads:
            raise ValueError(f"`heads` is {self.heads}, and must divide {self._projections().channels()}")
        self._described_attention().check()

    def _fused(self, sequence_rows: int) -> product.Product:
        plain = product.Product.of(self.input, self._projections().split().weights[:1], scales=self.scales)
        shape = dataclasses.replace(
            plain.shape,
            rows=self.input.shape[0] * sequence_rows,
            weights_in_tile=3,
            sequence_rows=sequence_rows,
        )
        mask_dtype = None if self.key_mask is None else self.key_mask.dtype
        dtype = self._described_attention().result_dtype()
        return dataclasses.replace(plain, dtype=dtype, shape=shape, key_mask_dtype=mask_dtype)

    def _is_worth_fusing(self, sequence_rows: int) -> bool:
        plan, multiprocessors = self._fused(sequence_rows).plan(), driver.multiprocessors(self.input.device)
        room = round_up(plan.tiles, multiprocessors) * plan.tile_rows
        return row_count(self.input) * self.heads >= _LEAST_FILLING[plan.tiling.teams] * room

    def _paddings(self) -> list[int]:
        """The lengths to which one kernel would pad the sequences: at most one, unless sizes are symbolic."""
        batch, length, _ = self.input.shape
        head_size = self._projections().channels() // self.heads
        if self.weights[0].element_size() != 2 or head_size != tiles.ATTENDED_HEAD_SIZE:
            return []
        if is_symbolic(length):
            return list(tiles.ATTENDED)
        shortest = [rows for rows in tiles.ATTENDED if length <= rows][:1]
        return [rows for rows in shortest if is_symbolic(batch) or (batch and self._is_worth_fusing(rows))]

    def may_be_one_kernel(self) -> bool:
        return bool(self._paddings())

    def kernels(self) -> set[Kernel]:
        fused = {kernel for rows in self._paddings() for kernel in self._fused(rows).kernels()}
        if fused and not is_symbolic(*self.input.shape[:2]):
            return fused
        return fused | self._separate_kernels()

    def _launch(self, output: Tensor, scales: Tensor | None = None) -> None:
        if not (paddings := self._paddings()):
            self._attention(self._projections().launch()).launch_into(output, scales)
            return
        projections = self._projections().split()
        self._fused(paddings[0]).launch(
            [self.input],
            projections.weights,
            projections.biases,
            [output],
            output_scales=driver.address(scales),
            key_mask=driver.address(self.key_mask),
            key_mask_strides=() if self.key_mask is None else self.key_mask.stride(),
            length=self.input.shape[1],
            causal=self.causal,
            empty_rows=EMPTY_ROWS.index(self.empty_rows),
            scale=tiles.ATTENDED_HEAD_SIZE**-0.5 if self.scale is None else self.scale,
        )


class SelfAttention(SelfAttending[Tensor]):
    """`attention` of the projections of `input` (batch, length, width), as (batch, length, channels).

    `weights` are those of Q, K and V, or one that holds all three, and `biases` go with them. With `scales`,
    `input` is FP8 from `quantise`, and so are the projections' products.
    """

    def _attention(self, projected: Sequence[Tensor]) -> Attention:
        return Attention(*self._attention_arguments(projected))

    def allocate(self) -> Tensor:
        return self._projections().allocate_one()

    def reference(self) -> Tensor:
        return heads_joined(self._attention(self._projections().reference()).reference())

    def launch(self, outputs: Tensor) -> None:
        self._launch(outputs)


self_attention = register(SelfAttention)
