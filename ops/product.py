"""Launch the matrix product of csrc/linear.cuh, and the row kernel that may follow it."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from encfuse.ops import checks, driver, fp8, halve, lookahead, rows, tiles
from encfuse.ops.casting import FEW_TENSORS, casts_struct
from encfuse.ops.kernel import (
    Bounds,
    Divisor,
    Float,
    Int,
    Kernel,
    Long,
    Matrix,
    Pointer,
    TensorMap,
    divisor,
    instance,
    parameters,
)
from encfuse.ops.layout import aligned_rows, ceil_div, dense, is_symbolic, matrix, round_up, row_count
from encfuse.ops.operand import Operand

MAX_PRODUCTS = 3
_CYCLES_PER_CAST_CHUNK = 2000
_ADDING = ("add", "gain_add")
# Up to these depths, below these numbers of rows, cuBLAS can be twice as exact as the tensor cores.
_PLAIN_DEPTHS = ((64, 120), (4096, 56), (checks.MAX_ROWS + 1, 32))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
}


class _Prefetch(ctypes.Structure):
    _fields_ = (("start", Pointer), ("bytes", Int), ("share_bytes", Int))


_Params = parameters(
    inputs=TensorMap * MAX_PRODUCTS,
    weights=TensorMap * MAX_PRODUCTS,
    biases=Pointer * MAX_PRODUCTS,
    outputs=Pointer * MAX_PRODUCTS,
    residual=Pointer,
    gain=Pointer,
    later_weights=_Prefetch * lookahead.MAX_SPANS,
    later_casts=casts_struct(FEW_TENSORS),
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
    prefetch_steps=Int,
    weights_are_ready=Int,
    bounds=Bounds * MAX_PRODUCTS,
    head_weights=Pointer * MAX_PRODUCTS,
    cos=Pointer,
    sin=Pointer,
    head_epsilon=Float,
    depth=Int,
    is_plain=Int,
    plain_inputs=Matrix * MAX_PRODUCTS,
    plain_weights=Matrix * MAX_PRODUCTS,
    input_scales=Pointer,
    weight_scales=Pointer * MAX_PRODUCTS,
    output_scales=Pointer,
    scale_blocks=Int,
    live_rows=Pointer,
    key_mask=Pointer,
    key_mask_strides=Long * 2,
    length=Int,
    causal=Int,
    empty_rows=Int,
    scale=Float,
)


def _check_input(
    input: Tensor, weight: Tensor, scales: Tensor | None, may_have_blocks: bool = False
) -> Tensor:
    """Return a tensor with the dtype and the device that the other operands must have."""
    checks.floating("input", input, min_dims=1)
    if scales is None:
        return input
    fp8.check(input, scales, may_have_blocks)
    checks.floating("weight", weight)
    checks.on_device("weight", weight, input)
    return weight


def check_operands(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, scales: Tensor | None = None
) -> None:
    like = _check_input(input, weight, scales, may_have_blocks=True)
    checks.dimensions("weight", weight, "outputs", "inputs")
    checks.operand("weight", weight, (weight.shape[0], input.shape[-1]), like)
    checks.operand("bias", bias, weight.shape[:1], like)
    checks.typed("residual", residual, output_shape(input, weight), checks.own_or_fp32(like.dtype), like)


def check_parallel(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    counts: Sequence[int],
    scales: Tensor | None = None,
) -> None:
    """Projections of one shape, of one input or of one each."""
    checks.length("weights", weights, counts)
    checks.length("biases", biases, [len(weights)])
    checks.length("inputs", inputs, {1, len(weights) if scales is None else 1})
    like = _check_input(inputs[0], weights[0], scales)
    checks.dimensions("weights[0]", weights[0], "outputs", "inputs")
    for index, input in enumerate(inputs[1:], 1):
        checks.operand(f"inputs[{index}]", input, inputs[0].shape, inputs[0])
    shape = (weights[0].shape[0], inputs[0].shape[-1])
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        checks.operand(f"weights[{index}]", weight, shape, like)
        checks.operand(f"biases[{index}]", bias, shape[:1], like)


def check_kernel(input: Tensor, weight: Tensor, scales: Tensor | None = None) -> None:
    if scales is None:
        checks.kernel_dtype("input", input.dtype)
        checks.kernel_width("the width of `input`", input.shape[-1])
    else:
        fp8.check_narrow("weight", weight)
        checks.kernel_width("the width of `input`", input.shape[-1], rows.MAX_WIDTH, fp8.WIDTH_MULTIPLE)
    checks.kernel_width("the number of rows of `weight`", weight.shape[0])
    checks.kernel_rows("input", row_count(input))


def output_shape(input: Tensor, weight: Tensor) -> tuple[int, ...]:
    return (*input.shape[:-1], weight.shape[0])


def reference(input: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None) -> Tensor:
    return F.linear(input, weight, bias) if scales is None else fp8.linear(input, scales, weight, bias)


def flops(input: Tensor, weight: Tensor) -> int:
    return 2 * input.numel() * weight.shape[0]


@functools.cache
def _specialise(
    operand: str, tiling: tiles.Tiling, header: str, epilogue: tuple[Any, ...], is_counted: bool
) -> Kernel:
    tiling_name = instance("Tiling", *dataclasses.astuple(tiling))
    epilogue_name = instance(*epilogue) if epilogue[1:] else epilogue[0]
    type_name = instance("Linear", operand, tiling_name, epilogue_name, *[True] * is_counted)
    return Kernel(header, type_name, _Params, tiling.cluster_size)


def _quantise_weights(weights: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Afresh on every call, since they may have changed."""
    shape = (len(weights), *weights[0].shape)
    values = driver.scratch(weights[0], shape, fp8.DTYPE)
    scales = driver.scratch(weights[0], shape[:2], torch.float32)
    rows.quantise_weights(weights, values, scales)
    return values.unbind(), scales.unbind()


@dataclass(slots=True)
class Product:
    """`activation(input @ weight.T + bias)`, combined and perhaps normed, whatever op asks for it."""

    dtype: torch.dtype  # of the result
    device: torch.device
    shape: tiles.Shape
    activation: str = "none"
    combine: str = "nothing"  # as `Combine` in csrc/linear_epilogue.cuh
    norm: rows.Norm | None = None
    is_clipped: bool = False
    rotary_segments: int = 0
    key_mask_dtype: torch.dtype | None = None
    scales: Tensor | None = None  # of an FP8 input
    weight_dtype: torch.dtype = torch.bfloat16  # beside an FP8 input
    live_rows: Tensor | None = None

    def __post_init__(self) -> None:
        self.shape = dataclasses.replace(self.shape, has_residual=self.combine in (*_ADDING, "multiply"))

    @classmethod
    def of(
        cls,
        input: Tensor,
        weights: Sequence[Tensor],
        activation: str = "none",
        combine: str = "nothing",
        scales: Tensor | None = None,
        live_rows: Tensor | None = None,
    ) -> "Product":
        columns, depth = map(int, weights[0].shape)
        shape = tiles.Shape(Operand.of(input.dtype), row_count(input), columns, depth, len(weights))
        if scales is not None:
            shape = dataclasses.replace(shape, scale_block=fp8.block_of(input, scales))
        dtype = weights[0].dtype
        return cls(
            dtype,
            input.device,
            shape,
            activation,
            combine,
            scales=scales,
            weight_dtype=dtype,
            live_rows=live_rows,
        )

    def _split_cycles(self) -> float | None:
        """The row kernel adds up splits, so they come free where it runs anyway, for the norm."""
        is_plain = self.activation == "none" and self.combine in ("nothing", *_ADDING) and not self.is_clipped
        suits_rows = self.shape.products == 1 and self.shape.columns <= rows.MAX_WIDTH
        if not (is_plain and suits_rows and self.live_rows is None):
            return None
        return 0.0 if self.norm else tiles.LAUNCH_CYCLES

    def plan(self) -> tiles.Plan:
        return tiles.choose(self.shape, driver.multiprocessors(self.device), self._split_cycles())

    def _kernel(self, tiling: tiles.Tiling, split: bool) -> Kernel:
        shape, operand, is_counted = self.shape, str(self.shape.operand), self.live_rows is not None
        if self.scales is not None:
            operand = instance("Fp8", self.weight_dtype, shape.scale_block)
        if shape.head_size:
            heads = ("NormedHeads", shape.head_size, self.rotary_segments)
            return _specialise(operand, tiling, "qkv_heads.cuh", heads, is_counted)
        if shape.sequence_rows:
            attended = (
                "Attended",
                self.dtype,
                shape.sequence_rows,
                tiling.team_warpgroups,
                self.key_mask_dtype,
            )
            return _specialise(operand, tiling, "self_attention.cuh", attended, is_counted)
        steps = f"Activation::{self.activation}", f"Combine::{self.combine}"
        whole = (
            ("Quantised", *steps) if shape.quantises else ("Finished", self.dtype, *steps, self.is_clipped)
        )
        return _specialise(operand, tiling, "linear.cuh", ("Partial",) if split else whole, is_counted)

    def kernels(self) -> set[Kernel]:
        if is_symbolic(self.shape.rows):
            menu, may_split = tiles.menu(self.shape), self._split_cycles() is not None
            forms = [(tiling, False) for tiling in menu]
            forms += [(tiling, True) for tiling in menu if may_split and tiles.can_split(tiling)]
        else:
            forms = [(self.plan().tiling, self.plan().splits > 1)] if self.shape.rows else []
        needed = {self._kernel(tiling, split) for tiling, split in forms}
        if any(tiles.is_halved(tiling, self.shape) for tiling, _ in forms):
            needed.add(halve.kernel(self.shape.depth))
        if forms and self.scales is not None:
            needed |= rows.weight_kernels(self.weight_dtype, self.shape.weight_rows, self.shape.depth)
        if any(split for _, split in forms):
            needed |= rows.split_kernels(self.dtype, self.norm, self.shape.rows, self.shape.columns)
        if self.norm and not all(split for _, split in forms):
            needed |= rows.norm_kernels(
                self.dtype, self.norm, self.shape.rows, self.shape.columns, self.live_rows
            )
        return needed

    def _later_casts(self, plan: tiles.Plan, dtype: torch.dtype) -> Any:
        """As much of a later cast as the loader's three neighbours can do before the product ends."""
        has_time = plan.tiling.has_spare_warps() and dtype.itemsize == 2 and self.live_rows is None
        if not has_time or not (casting := lookahead.next_cast(dtype)):
            return ()
        cycles = tiles.cycles(plan, self.shape, driver.multiprocessors(self.device))
        return casting.take(FEW_TENSORS, 3 * plan.blocks * int(cycles / _CYCLES_PER_CAST_CHUNK))

    def launch(
        self,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        residual: Tensor | None = None,
        normed: Tensor | None = None,
        gain: Tensor | None = None,
        **epilogue_fields: Any,
    ) -> None:
        plan, shape = self.plan(), self.shape
        matrices = {id(input): input for input in inputs}
        matrices = {
            key: (aligned_rows if shape.sequence_rows else matrix)(input) for key, input in matrices.items()
        }
        inputs = [matrices[id(input)] for input in inputs]
        residual, gain = dense(residual), dense(gain)
        weights, biases = [aligned_rows(weight) for weight in weights], [dense(bias) for bias in biases]
        split = plan.splits > 1
        sums = outputs
        if split:
            sums = [driver.scratch(outputs[0], (plan.splits, shape.rows, shape.columns), torch.float32)]

        count, loaded = len(inputs), [*inputs, *weights]
        ceilings: Sequence[Tensor | None] = [None] * len(loaded)
        weight_scales: Sequence[Tensor] = ()
        input_scales = dense(self.scales)
        if tiles.is_halved(plan.tiling, shape):
            loaded, ceilings = halve.launch(loaded)
        elif input_scales is not None:
            loaded[count:], weight_scales = _quantise_weights(weights)
        plain = list(map(halve.describe, [*inputs, *weights], ceilings))

        weight_rows = plan.tiling.columns // shape.weights_in_tile
        box = (
            (plan.tile_rows // shape.sequence_rows, shape.sequence_rows)
            if shape.sequence_rows
            else (plan.tile_rows,)
        )
        params = _Params(
            inputs=tuple(driver.panel_map(x, box, shape.operand) for x in loaded[:count]),
            weights=tuple(driver.panel_map(x, (weight_rows,), shape.operand) for x in loaded[count:]),
            biases=tuple(map(driver.address, biases)),
            outputs=tuple(map(driver.address, sums)),
            residual=driver.address(residual),
            gain=driver.address(gain),
            later_weights=tuple(
                (start, size, round_up(ceil_div(size, plan.blocks * plan.prefetch_steps()), 128))
                for start, size in lookahead.spans_after(weights)
            ),
            later_casts=self._later_casts(plan, weights[0].dtype),
            rows=shape.rows,
            columns=shape.columns,
            panels=plan.panels,
            column_tiles=divisor(plan.column_tiles),
            products=divisor(shape.products),
            splits=divisor(plan.splits),
            tile_rows=plan.tile_rows,
            tiles=plan.tiles,
            panels_per_split=plan.panels_per_split,
            stages=plan.stages,
            prefetch_steps=plan.prefetch_steps(),
            weights_are_ready=lookahead.are_ready(*loaded[count:], *biases),
            depth=shape.depth,
            is_plain=any(shape.rows < below and shape.depth <= depth for below, depth in _PLAIN_DEPTHS),
            plain_inputs=tuple(plain[:count]),
            plain_weights=tuple(plain[count:]),
            input_scales=driver.address(input_scales),
            weight_scales=tuple(map(driver.address, weight_scales)),
            scale_blocks=0 if input_scales is None else input_scales.shape[-1],
            live_rows=driver.address(self.live_rows),
            **epilogue_fields,
        )
        driver.launch(self._kernel(plan.tiling, split), params, self.device, plan.blocks, plan.shared_bytes)
        if split:
            rows.add_splits(sums[0], gain, residual, outputs[0], self.norm, normed)
        elif self.norm and normed is not None:
            rows.normalise(matrix(outputs[0]), self.norm, normed, live_rows=self.live_rows)
