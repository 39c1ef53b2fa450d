"""Launch the matrix product of csrc/linear.cuh, and the row kernel that may follow it."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from encfuse.ops import checks, driver, lookahead, rows, tiles
from encfuse.ops.kernel import Divisor, Int, Kernel, Pointer, TensorMap, divisor, instance, parameters
from encfuse.ops.layout import aligned_rows, ceil_div, dense, is_symbolic, matrix, round_up, row_count

MAX_PRODUCTS = 3
_LAUNCH_CYCLES = 3000.0  # what one more dependent kernel costs

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
}


class _Prefetch(ctypes.Structure):
    _fields_ = (("start", Pointer), ("bytes", Int), ("bytes_per_block", Int))


_Params = parameters(
    input=TensorMap,
    weights=TensorMap * MAX_PRODUCTS,
    biases=Pointer * MAX_PRODUCTS,
    outputs=Pointer * MAX_PRODUCTS,
    residual=Pointer,
    later_weights=_Prefetch * lookahead.MAX_SPANS,
    rows=Int,
    columns=Int,
    panels=Int,
    column_tiles=Divisor,
    products=Divisor,
    splits=Divisor,
    tile_rows=Int,
    tiles=Int,
    panels_per_split=Int,
    stages=Int,
    weights_are_ready=Int,
)


def check_operands(input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
    checks.floating("input", input, min_dims=1)
    checks.dimensions("weight", weight, "outputs", "inputs")
    checks.operand("weight", weight, (weight.shape[0], input.shape[-1]), input)
    checks.operand("bias", bias, weight.shape[:1], input)
    checks.operand("residual", residual, output_shape(input, weight), input)


def check_kernel(input: Tensor, weight: Tensor) -> None:
    checks.kernel_dtype("input", input)
    checks.kernel_width("the width of `input`", input.shape[-1])
    checks.kernel_width("the number of rows of `weight`", weight.shape[0])
    checks.kernel_rows("input", row_count(input))


def output_shape(input: Tensor, weight: Tensor) -> tuple[int, ...]:
    return (*input.shape[:-1], weight.shape[0])


def flops(input: Tensor, weight: Tensor) -> int:
    return 2 * input.numel() * weight.shape[0]


@functools.cache
def _specialise(
    dtype: torch.dtype, tiling: tiles.Tiling, activation: str, residual: bool, partial: bool
) -> Kernel:
    epilogue = "Partial" if partial else instance("Finished", f"Activation::{activation}", residual)
    type_name = instance("Linear", dtype, instance("Tiling", *dataclasses.astuple(tiling)), epilogue)
    return Kernel("linear.cuh", type_name, _Params, tiling.cluster_size)


@dataclass(slots=True)
class Product:
    """`activation(input @ weight.T + bias) + residual`, and perhaps its norm, whatever op asks for it."""

    dtype: torch.dtype
    device: torch.device
    shape: tiles.Shape
    activation: str = "none"
    has_residual: bool = False
    has_norm: bool = False

    @classmethod
    def of(
        cls,
        input: Tensor,
        weights: Sequence[Tensor],
        activation: str = "none",
        has_residual: bool = False,
        has_norm: bool = False,
    ) -> "Product":
        columns, depth = map(int, weights[0].shape)
        shape = tiles.Shape(row_count(input), columns, depth, len(weights))
        return cls(input.dtype, input.device, shape, activation, has_residual, has_norm)

    def _split_cycles(self) -> float | None:
        """The row kernel adds up splits, so they come free where it runs anyway, for the norm."""
        if self.activation != "none" or self.shape.products > 1 or self.shape.columns > rows.MAX_WIDTH:
            return None
        return 0.0 if self.has_norm else _LAUNCH_CYCLES

    def plan(self) -> tiles.Plan:
        return tiles.choose(self.shape, driver.multiprocessors(self.device), self._split_cycles())

    def _kernel(self, tiling: tiles.Tiling, split: bool) -> Kernel:
        return _specialise(self.dtype, tiling, self.activation, self.has_residual and not split, split)

    def kernels(self) -> set[Kernel]:
        if is_symbolic(self.shape.rows):
            forms = [(tiling, False) for tiling in tiles.MANY_ROWS + tiles.FEW_ROWS]
            forms += [(tiling, True) for tiling in tiles.FEW_ROWS if self._split_cycles() is not None]
        else:
            forms = [(self.plan().tiling, self.plan().splits > 1)] if self.shape.rows else []
        needed = {self._kernel(tiling, split) for tiling, split in forms}
        if any(split for _, split in forms):
            needed |= rows.split_kernels(self.dtype, self.shape.rows, self.shape.columns)
        if self.has_norm and not all(split for _, split in forms):
            needed |= rows.norm_kernels(self.dtype, self.shape.rows, self.shape.columns)
        return needed

    def launch(
        self,
        input: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        residual: Tensor | None = None,
        norm: rows.Norm | None = None,
        normed: Tensor | None = None,
    ) -> None:
        plan, shape = self.plan(), self.shape
        input, residual = matrix(input), dense(residual)
        weights, biases = [aligned_rows(weight) for weight in weights], [dense(bias) for bias in biases]
        split = plan.splits > 1
        sums = outputs
        if split:
            sums = [input.new_empty((plan.splits, shape.rows, shape.columns), dtype=torch.float32)]

        params = _Params(
            input=driver.panel_map(input, plan.tile_rows),
            weights=tuple(driver.panel_map(weight, plan.tiling.columns) for weight in weights),
            biases=tuple(map(driver.address, biases)),
            outputs=tuple(map(driver.address, sums)),
            residual=driver.address(residual),
            later_weights=tuple(
                (start, size, round_up(ceil_div(size, plan.blocks), 128))
                for start, size in lookahead.spans_after(weights)
            ),
            rows=shape.rows,
            columns=shape.columns,
            panels=ceil_div(shape.depth, driver.PANEL_COLUMNS),
            column_tiles=divisor(plan.column_tiles),
            products=divisor(shape.products),
            splits=divisor(plan.splits),
            tile_rows=plan.tile_rows,
            tiles=plan.tiles,
            panels_per_split=plan.panels_per_split,
            stages=plan.stages,
            weights_are_ready=lookahead.are_ready(*weights, *biases),
        )
        driver.launch(self._kernel(plan.tiling, split), params, self.device, plan.blocks, plan.shared_bytes)
        if split:
            rows.add_splits(sums[0], residual, outputs[0], norm, normed)
        elif norm is not None and normed is not None:
            rows.normalise(matrix(outputs[0]), norm, normed)
