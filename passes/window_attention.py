"""Swin's attention, with its projections moved out of the windows.

before: merge(linear(attention(linear(partition(x)), ..., table[index] + mask)))
after:  linear(window_attention(linear(x), ..., table, index))

A projection treats every token alike, so it commutes with the partition. It turns padding into its bias.
"""

import math
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from encfuse.ops.linear import Linear
from encfuse.ops.window_attention import WindowAttention
from encfuse.ops.windows import Windows
from encfuse.passes import constants
from encfuse.passes.nodes import axis, hint, is_tensor, value
from encfuse.passes.probe import PADDING, Probe, image_behind, ravel, sample, shape_of
from encfuse.passes.rewriter import Decline, Rewriter
from encfuse.passes.spellings import match, match_cast, match_op
from encfuse.passes.window_scores import Scores, match_scores


@dataclass
class _Operand:
    """Query, key or value: columns of a projection of an image's tokens."""

    linear: Node
    first_column: int
    tokens: Node
    windows: Windows
    is_normalised: bool


def _rows_in_image(windows: Windows, window: Tensor, token: Tensor) -> Tensor:
    """Where tokens of windows lie among the tokens of all images."""
    area = windows.height * windows.width
    rows = windows.partition(torch.arange(1, area + 1, device="cpu")[None, :, None])[
        0, window % windows.count, token, 0
    ]
    return (window // windows.count * area + rows - 1).where(rows > 0, PADDING)


def _shift_in(node: Node, size: int) -> tuple[int, int]:
    """A guess, which the caller checks."""
    for earlier in Probe.of_nothing(node).history():
        if (
            (roll := match(earlier.node, "roll"))
            and isinstance(roll.shifts, list | tuple)
            and len(roll.shifts) == 2
        ):
            down, across = (-int(shift) % size for shift in value(roll.shifts))
            return down, across
    return 0, 0


def _match_operand(node: Node, shape: tuple[int, ...], is_transposed: bool = False) -> _Operand | None:
    window, head, token, channel = at = sample(shape)
    if shape_of(node) != ((*shape[:2], shape[3], shape[2]) if is_transposed else shape):
        return None
    probe = Probe.at(node, window, head, *((channel, token) if is_transposed else (token, channel))).origin()
    if match(wide := match_cast(probe.node), "normalize") and wide:  # fp32 under CUDA's autocast
        probe = Probe(wide, probe.index)
    unit = match(probe.node, "normalize")
    if unit:
        is_plain = (unit.p, unit.eps, axis(unit.dim, unit.input)) == (2, 1e-12, -1)
        if not is_plain or shape_of(probe.node) != shape or not probe.is_at(ravel(at, shape)):
            return None
        probe = Probe(unit.input, probe.index).origin()
    if not (linear := match_op(probe.node, Linear)) or bool((probe.index < 0).any()):
        return None
    columns, depth = shape_of(linear["weight"])
    offsets = probe.index % columns - head * shape[3] - channel
    depths = (torch.arange(len(head), device="cpu") + token) % depth
    source = Probe(linear["input"], probe.index // columns * depth + depths)
    size = math.isqrt(shape[2])
    for image, height, width in image_behind(source) if offsets.min() == offsets.max() else ():
        windows = Windows(hint(height), hint(width), size, _shift_in(source.node, size))
        rows = _rows_in_image(windows, window, token)
        fits = shape_of(image.node)[0] * windows.count == shape[0] and shape_of(image.node)[-1] == depth
        if fits and image.is_at((rows * depth + depths).where(rows != PADDING, PADDING)):
            fixed = Windows(int(height), int(width), size, windows.shift)
            return _Operand(probe.node, int(offsets[0]), image.node, fixed, bool(unit))
    return None


def _sole_readers(node: Node) -> list[Node]:
    """The chain of nodes that alone read the one before, up to the first that is not a mere move."""
    chain: list[Node] = []
    while len(readers := list(filter(is_tensor, node.users))) == 1:
        chain.append(node := readers[0])
        if not Probe.of_nothing(node).before():
            break
    return chain


def _match_output(attention: Node, windows: Windows) -> tuple[dict[str, Any], Node] | None:
    """The output projection, and the node in which its result is back in image order."""
    *_, projection = [attention, *_sole_readers(attention)]
    if not (linear := match_op(projection, Linear)):
        return None
    shape, (columns, depth) = shape_of(attention), shape_of(linear["weight"])
    window, head, token, channel = at = sample(shape)
    own_rows = window * shape[2] + token
    heads_joined = Probe(linear["input"], own_rows * depth + head * shape[3] + channel).origin()
    if (
        depth != shape[1] * shape[3]
        or heads_joined.node is not attention
        or not heads_joined.is_at(ravel(at, shape))
    ):
        return None
    rows = _rows_in_image(windows, window, token)
    kept, column = rows != PADDING, torch.arange(len(rows), device="cpu") % columns
    for end in reversed(_sole_readers(projection)):
        tokens = shape[0] // windows.count * windows.height * windows.width
        if shape_of(end)[-1:] == (columns,) and math.prod(shape_of(end)) == tokens * columns:
            origin = Probe(end, (rows * columns + column)[kept]).origin()
            if origin.node is projection and origin.is_at((own_rows * columns + column)[kept]):
                return linear, end
    return None


def _mask_value(scores: Scores, windows: Windows, at: list[Tensor]) -> float:
    seams, total = windows.seams(torch.device("cpu")), 0.0
    for steps, term in scores.masks:
        mask = constants.evaluate_on_cpu(steps).flatten()
        fill = mask[mask.abs().argmax()]
        is_aligned = term.is_at(ravel([at[0] % windows.count, at[2], at[3]], seams.shape))
        if not (is_aligned and torch.equal(mask, fill.where(seams.flatten(), 0))):
            raise Decline("it adds a mask that is not the one of its shifted windows")
        total += float(fill)
    return total


def _project(operands: list[_Operand], channels: int, rewriter: Rewriter) -> dict[str, Node | None]:
    """Redo the projections on tokens in image order."""
    arguments: dict[str, Node | None] = {}
    projected: dict[Node, Node] = {}
    for name, operand in zip(("query", "key", "value"), operands, strict=True):
        linear, windows = match_op(operand.linear, Linear), operand.windows
        assert linear
        if operand.linear not in projected:
            projected[operand.linear] = rewriter.emit(Linear, **linear | {"input": operand.tokens})
        is_padded = windows.height % windows.size or windows.width % windows.size
        parts = {name: projected[operand.linear], f"{name}_padding": linear["bias"] if is_padded else None}
        columns = (..., slice(operand.first_column, operand.first_column + channels))
        for key, part in parts.items():
            is_packed = part is not None and shape_of(part)[-1] != channels
            arguments[key] = rewriter.call(operator.getitem, part, columns) if is_packed else part
    return arguments


def _bias_arguments(scores: Scores, dtype: torch.dtype, rewriter: Rewriter) -> dict[str, Node | None]:
    assert scores.bias
    table = scores.bias.table
    for step in scores.bias.steps:
        table = rewriter.call(step.node.target, *map_arg(step.node.args, lambda _: table))  # noqa: B023
    head_scales = scores.head_scales and rewriter.call(
        torch.flatten, rewriter.cast(scores.head_scales, dtype)
    )
    return {
        "bias_table": rewriter.cast(table, dtype),
        "bias_index": scores.bias.index,
        "head_scales": head_scales,
    }


def recognise_window_attention(node: Node, rewriter: Rewriter) -> None:
    if not (found := match_scores(node)):
        return
    (scores, at), shape = found, shape_of(node)
    query = _match_operand(scores.query, shape)
    key = _match_operand(scores.key, shape, scores.key_is_transposed)
    values = _match_operand(scores.value, shape)
    if not (query and key and values) or query.is_normalised != key.is_normalised or values.is_normalised:
        return
    windows = query.windows
    if not windows == key.windows == values.windows or not (output := _match_output(node, windows)):
        return
    projection, end = output
    mask_value = _mask_value(scores, windows, at)

    rewriter.move_before(end)
    attended = rewriter.emit(
        WindowAttention,
        **_project([query, key, values], shape[1] * shape[3], rewriter),
        **_bias_arguments(scores, value(node).dtype, rewriter),
        height=windows.height,
        width=windows.width,
        window=windows.size,
        shift=list(windows.shift),
        scale=scores.scale,
        mask_value=mask_value,
        cosine=query.is_normalised,
    )
    if shape_of(attended)[:-1] != shape_of(end)[:-1]:
        attended = rewriter.call(torch.reshape, attended, (-1, *shape_of(end)[1:-1], shape[1] * shape[3]))
    rewriter.replace(end, rewriter.emit(Linear, **projection | {"input": attended}))
    for steps, _ in scores.masks:
        constants.erase_if_unread(steps)
