import dataclasses
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from encfuse.ops import checks, driver, lookahead, product, rows
from encfuse.ops.kernel import Int, Kernel, Pointer, RowNorm, TensorMap, instance, parameters
from encfuse.ops.layout import aligned_rows, ceil_div, dense, is_symbolic, matrix, row_count
from encfuse.ops.linear import Linear
from encfuse.ops.op import Op, register
from encfuse.ops.operand import PANEL_ROW_BYTES, Operand

MAX_WIDTH = 256
_TILE_ROWS = 64
_SMALL_WEIGHT_ELEMENTS = 2**16
_MOST_HIDDEN_BYTES = 128 * 2**20


_Params = parameters(
    up=TensorMap,
    down=TensorMap,
    out=TensorMap,
    input=Pointer,
    up_bias=Pointer,
    down_bias=Pointer,
    total=Pointer,
    normed=Pointer,
    attended=Pointer,
    out_bias=Pointer,
    norm=RowNorm,
    next_norm=RowNorm,
    rows=Int,
    hidden=Int,
    stages=Int,
    weights_are_ready=Int,
)


def _warpgroups(width: int) -> int:
    """As many as leave each the registers for its rows' sums."""
    return 3 if width <= 128 else 2


@functools.cache
def _specialise(dtype: torch.dtype, width: int, activation: str, projects: bool) -> Kernel:
    return Kernel(
        "mlp.cuh",
        instance("Mlp", dtype, width, _warpgroups(width), f"Activation::{activation}", projects),
        _Params,
    )


@dataclass
class Mlp(Op[list[Tensor]]):
    """`total = input + down(activation(up(layer_norm(input))))`, for rows of up to 256 channels.

    Returns `[total]`, or `[total, layer_norm(total)]` if `next_eps` is given. With `attended`, of the
    shape of `input`, `attended @ out_weight.T + out_bias` is added to `input` first.
    """

    input: Tensor
    up_weight: Tensor
    up_bias: Tensor | None
    activation: str
    down_weight: Tensor
    down_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float = 1e-5
    next_weight: Tensor | None = None
    next_bias: Tensor | None = None
    next_eps: float | None = None
    attended: Tensor | None = None
    out_weight: Tensor | None = None
    out_bias: Tensor | None = None

    def _projection(self) -> Linear | None:
        if self.attended is None or self.out_weight is None:
            return None
        return Linear(self.attended, self.out_weight, self.out_bias, "none", self.input)

    def _norm(self) -> rows.Norm:
        return rows.Norm(self.norm_weight, self.norm_bias, self.eps)

    def _next_norm(self) -> rows.Norm | None:
        return rows.Norm.optional("next_", self.next_weight, self.next_bias, self.next_eps)

    def check(self) -> None:
        checks.floating("input", self.input, min_dims=1)
        checks.dimensions("up_weight", self.up_weight, "hidden", "width")
        hidden, width = self.up_weight.shape[0], self.input.shape[-1]
        checks.operand("up_weight", self.up_weight, (hidden, width), self.input)
        checks.operand("up_bias", self.up_bias, (hidden,), self.input)
        checks.operand("down_weight", self.down_weight, (width, hidden), self.input)
        checks.operand("down_bias", self.down_bias, (width,), self.input)
        if not self._projection() and any(
            x is not None for x in (self.attended, self.out_weight, self.out_bias)
        ):
            raise ValueError("`attended` and `out_weight` need each other, and `out_bias` needs both")
        checks.operand("attended", self.attended, self.input.shape, self.input)
        checks.operand("out_weight", self.out_weight, (width, width), self.input)
        checks.operand("out_bias", self.out_bias, (width,), self.input)
        checks.one_of("activation", self.activation, product.ACTIVATIONS)
        self._norm().check("norm_", width, self.input)
        if norm := self._next_norm():
            norm.check("next_", width, self.input)

    def check_kernel(self) -> None:
        checks.kernel_dtype("input", self.input.dtype)
        checks.kernel_width("the width of `input`", self.input.shape[-1], MAX_WIDTH, multiple=16)
        checks.kernel_width("the number of rows of `up_weight`", self.up_weight.shape[0])
        checks.kernel_rows("input", row_count(self.input))

    def allocate(self) -> list[Tensor]:
        return [self.input.new_empty(self.input.shape) for _ in range(1 if self.next_eps is None else 2)]

    def reference(self) -> list[Tensor]:
        input = projection.reference() if (projection := self._projection()) else self.input
        hidden = Linear(
            self._norm().reference(input), self.up_weight, self.up_bias, self.activation
        ).reference()
        total = Linear(hidden, self.down_weight, self.down_bias, "none", input).reference()
        norm = self._next_norm()
        return [total, norm.reference(total)] if norm else [total]

    def flops(self) -> int:
        projection = self._projection()
        return 2 * product.flops(self.input, self.up_weight) + (projection.flops() if projection else 0)

    def _kernel(self) -> Kernel:
        return _specialise(
            self.input.dtype, int(self.input.shape[-1]), self.activation, self.attended is not None
        )

    def can_fuse(self) -> bool:
        """In 32 bits, the hidden layer and the sums would not fit in the registers together."""
        return self.input.element_size() == 2

    def _is_worth_fusing(self) -> bool:
        """A block walks the hidden layer alone, so few rows of a wide one are quicker as two products."""
        tiles = ceil_div(row_count(self.input), _TILE_ROWS)
        is_small = self.up_weight.numel() <= _SMALL_WEIGHT_ELEMENTS
        return self.can_fuse() and (is_small or 4 * tiles > driver.multiprocessors(self.input.device))

    def _products(self, count: int) -> tuple[product.Product, product.Product]:
        up = product.Product.of(self.input, [self.up_weight], self.activation)
        up.shape = dataclasses.replace(up.shape, rows=count)
        shape = dataclasses.replace(up.shape, columns=up.shape.depth, depth=up.shape.columns)
        return up, product.Product(up.dtype, up.device, shape, "none", "add", self._next_norm())

    def _slices(self) -> list[int]:
        """The rows of each. A whole hidden layer, and its halves, would take more memory than all else."""
        if is_symbolic(count := row_count(self.input)):
            return [count]
        parts = max(ceil_div(count * len(self.up_weight) * self.input.element_size(), _MOST_HIDDEN_BYTES), 1)
        return [(count + part) // parts for part in range(parts)]

    def _separate_kernels(self, count: int) -> set[Kernel]:
        up, down = self._products(count)
        return (
            up.kernels() | down.kernels() | rows.norm_kernels(up.dtype, self._norm(), count, up.shape.depth)
        )

    def kernels(self) -> set[Kernel]:
        separate = {kernel for count in self._slices() for kernel in self._separate_kernels(count)}
        separate |= projection.kernels() if (projection := self._projection()) else set()
        if self.can_fuse() and is_symbolic(row_count(self.input)):
            return separate | {self._kernel()}
        return {self._kernel()} if self._is_worth_fusing() else separate

    def launch(self, outputs: list[Tensor]) -> None:
        if self._is_worth_fusing():
            self._launch_fused(outputs)
            return
        counts, whole = self._slices(), self.input
        if projection := self._projection():
            projection.launch(whole := driver.scratch(whole, whole.shape))
        hidden = driver.scratch(outputs[0], (max(counts), len(self.up_weight)))
        for input, *results in zip(*(matrix(x).split(counts) for x in (whole, *outputs)), strict=True):
            self._launch_separately(input, hidden[: len(input)], *results)

    def _launch_separately(self, input: Tensor, hidden: Tensor, total: Tensor, *normed: Tensor) -> None:
        up, down = self._products(len(input))
        rows.normalise(input, self._norm(), total)
        up.launch([total], [self.up_weight], [self.up_bias], [hidden])
        down.launch([hidden], [self.down_weight], [self.down_bias], [total], input, *normed)

    def _launch_fused(self, outputs: list[Tensor]) -> None:
        hidden, width = self.up_weight.shape
        up, down = aligned_rows(self.up_weight), aligned_rows(self.down_weight)
        out = down if self.out_weight is None else aligned_rows(self.out_weight)
        operands = [dense(x) for x in (self.input, self.up_bias, self.down_bias)]
        attended, out_bias = dense(self.attended), dense(self.out_bias)
        norm, next_norm = self._norm().dense(), (self._next_norm() or rows.NO_NORM).dense()
        operand = Operand.of(up.dtype)
        stage_bytes = ceil_div(width, operand.panel_columns) * _TILE_ROWS * PANEL_ROW_BYTES
        # A warpgroup's rows take as much room as a stage.
        buffers = (driver.MAX_SHARED_BYTES - driver.BARRIER_BYTES) // stage_bytes
        stages = min(buffers - _warpgroups(width), driver.MAX_STAGES)
        params = _Params(
            driver.panel_map(up, (_TILE_ROWS,), operand),
            driver.panel_map(down, (width,), operand),
            driver.panel_map(out, (width,), operand),
            *map(driver.address, (*operands, *outputs)),
            attended=driver.address(attended),
            out_bias=driver.address(out_bias),
            norm=norm.packed(),
            next_norm=next_norm.packed(),
            rows=row_count(self.input),
            hidden=hidden,
            stages=stages,
            weights_are_ready=lookahead.are_ready(up, down, out),
        )
        blocks = min(ceil_div(row_count(self.input), _TILE_ROWS), driver.multiprocessors(up.device))
        shared_bytes = driver.BARRIER_BYTES + (stages + _warpgroups(width)) * stage_bytes
        driver.launch(self._kernel(), params, up.device, blocks, shared_bytes)


mlp = register(Mlp)
