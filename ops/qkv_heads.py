import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import bounds, checks, driver, halve, product, rows
from encfuse.ops.kernel import Kernel
from encfuse.ops.layout import dense
from encfuse.ops.op import Op, register

MAX_HEAD_SIZE = 80  # a tile is two heads wide, and must leave registers for the epilogue


@dataclass
class QkvHeads(Op[list[Tensor]]):
    """Project to Q, K and V as (..., heads, head size), clip them, RMS-norm each head, and rotate Q and K.

    `inputs` holds one input, or one for each. `bounds` is empty, or holds a lower and an upper bound for
    each. `cos` and `sin` are (..., head size). The rotation is `x * cos + rotate_half(x) * sin` within each
    of `segments` equal runs of a head's channels. With `scales`, the one input is FP8 from `quantise`, and
    so are the products.
    """

    inputs: Sequence[Tensor]
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    bounds: Sequence[Tensor | None]
    norm_weights: Sequence[Tensor | None]
    eps: float
    cos: Tensor
    sin: Tensor
    segments: int = 1
    scales: Tensor | None = None
    live_rows: Tensor | None = None

    def _inputs(self) -> list[Tensor]:
        return list(self.inputs) * (3 // len(self.inputs))

    def check(self) -> None:
        product.check_parallel(self.inputs, self.weights, self.biases, (3,), self.scales)
        like = self.weights[0]
        checks.live_rows(self.live_rows, like)
        bounds.check("bounds", self.bounds, (0, 3), like)
        checks.floating("cos", self.cos, min_dims=1)
        size = self.cos.shape[-1]
        checks.operand("cos", self.cos, (*self.inputs[0].shape[:-1], size), like)
        checks.operand("sin", self.sin, self.cos.shape, like)
        if not size or self.weights[0].shape[0] % size or self.segments < 1 or size % (2 * self.segments):
            raise ValueError(f"`cos` gives head size {size}, which does not suit `weights` or `segments`")
        checks.length("norm_weights", self.norm_weights, (3,))
        for index, weight in enumerate(self.norm_weights):
            checks.operand(f"norm_weights[{index}]", weight, (size,), like)

    def check_kernel(self) -> None:
        product.check_kernel(self.inputs[0], self.weights[0], self.scales)
        checks.kernel_width("the width of `inputs[0]`", self.inputs[0].shape[-1], halve.MAX_DEPTH)
        checks.kernel_width(
            "the head size of `cos`",
            self.cos.shape[-1],
            MAX_HEAD_SIZE,
            multiple=math.lcm(8, 4 * self.segments),
        )

    def _heads(self) -> tuple[int, int]:
        return self.weights[0].shape[0] // self.cos.shape[-1], self.cos.shape[-1]

    def allocate(self) -> list[Tensor]:
        return [self.cos.new_empty(*self.cos.shape[:-1], *self._heads()) for _ in range(3)]

    def _rotate(self, heads: Tensor) -> Tensor:
        first, second = heads.unflatten(-1, (self.segments, 2, heads.shape[-1] // self.segments // 2)).unbind(
            -2
        )
        turned = torch.stack([-second, first], dim=-2).flatten(-3)
        return heads * self.cos.unsqueeze(-2) + turned * self.sin.unsqueeze(-2)

    def reference(self) -> list[Tensor]:
        operands = zip(self._inputs(), self.weights, self.biases, bounds.pairs(self.bounds, 3), strict=True)
        projected = (
            bounds.clip(product.reference(x, weight, bias, self.scales).to(weight.dtype), *limits)
            for x, weight, bias, limits in operands
        )
        query, key, value = (
            rows.Norm(weight, None, self.eps, centred=False).reference(x.unflatten(-1, self._heads()))
            for x, weight in zip(projected, self.norm_weights, strict=True)
        )
        return [x.contiguous() for x in (self._rotate(query), self._rotate(key), value)]

    def flops(self) -> int:
        return 3 * product.flops(self.inputs[0], self.weights[0])

    def _product(self) -> product.Product:
        plain = product.Product.of(self.inputs[0], self.weights, scales=self.scales, live_rows=self.live_rows)
        shape = dataclasses.replace(plain.shape, head_size=int(self.cos.shape[-1]))
        return dataclasses.replace(plain, shape=shape, rotary_segments=self.segments)

    def kernels(self) -> set[Kernel]:
        return self._product().kernels()

    def launch(self, outputs: list[Tensor]) -> None:
        cos, sin, norm_weights = dense(self.cos), dense(self.sin), [dense(x) for x in self.norm_weights]
        self._product().launch(
            self._inputs(),
            self.weights,
            self.biases,
            outputs,
            bounds=bounds.addresses(*bounds.pairs(self.bounds)),
            head_weights=tuple(map(driver.address, norm_weights)),
            cos=cos.data_ptr(),
            sin=sin.data_ptr(),
            head_epsilon=self.eps,
        )


qkv_heads = register(QkvHeads)
