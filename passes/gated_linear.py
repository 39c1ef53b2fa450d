"""`activation(linear(x, gate)) * linear(x, up)` -> `gated_linear`, also from halves of one projection."""

import operator
from typing import Any

from torch.fx import Node

from encfuse.ops.gated_linear import GatedLinear
from encfuse.ops.geglu import Geglu
from encfuse.passes.activation import Activation, match_activation
from encfuse.passes.clipping import NO_BOUNDS, match_clip, match_projection, projection_arguments
from encfuse.passes.linear import match_plain_linear
from encfuse.passes.nodes import is_tensor, read_once, read_only_by, same_sizes, value
from encfuse.passes.probe import Probe, ravel, sample, shape_of
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import either_order, match


def _half_of(piece: Node) -> tuple[Node, int] | None:
    """The tensor of whose last dimension this is a half, and which half."""
    if (
        not match(piece, "getitem")
        or 0 in (shape := shape_of(piece))
        or not shape
        or not isinstance(value(piece).shape[-1], int)
    ):
        return None
    *rows, column = at = sample(shape)
    whole = Probe.at(piece, *at).before()
    if not whole or not same_sizes(value(whole.node).shape, (*value(piece).shape[:-1], 2 * shape[-1])):
        return None
    halves = (
        half
        for half in (0, 1)
        if whole.is_at(ravel([*rows, column + half * shape[-1]], shape_of(whole.node)))
    )
    return next(((whole.node, half) for half in halves), None)


def _fuse_halves(node: Node, gate: Activation, up: Node, rewriter: Rewriter) -> None:
    gates, values = _half_of(gate.input), _half_of(up)
    if not gates or not values or gates[0] is not values[0] or gates[1] == values[1]:
        return
    whole, width = gates[0], shape_of(up)[-1]
    linear = match_plain_linear(whole)
    pieces = [gate.input, up]
    is_private = read_only_by([whole], [*pieces, *(piece.args[0] for piece in pieces)])  # type: ignore[list-item]
    if linear and is_private and read_once(up):

        def rows(tensor: Node | None, half: int) -> Any:
            return tensor and rewriter.call(operator.getitem, tensor, slice(half * width, (half + 1) * width))

        halves = [
            linear | {name: rows(linear[name], half) for name in ("weight", "bias")}
            for half in (gates[1], values[1])
        ]
        rewriter.replace(
            node, rewriter.emit(GatedLinear, **projection_arguments(halves, []), activation=gate.kind)
        )
    elif gates[1] == 1 and gate.kind in ("gelu", "gelu_tanh"):
        rewriter.replace(
            node, rewriter.emit(Geglu, input=whole, approximate="none" if gate.kind == "gelu" else "tanh")
        )


def fuse_gate(node: Node, rewriter: Rewriter) -> None:
    call = match(node, "mul")
    for activated, up in either_order(call) if call else ():
        gate = is_tensor(activated) and is_tensor(up) and read_once(activated) and match_activation(activated)
        if not gate or activated is up or not read_only_by([gate.input], gate.readers):
            continue
        projections = match_projection(gate.input), match_projection(up)
        if not (projections[0] and projections[1]):
            _fuse_halves(node, gate, up, rewriter)
            return
        (gate_linear, gate_bounds), (up_linear, up_bounds) = projections[0], projections[1]
        clip = read_once(node) and match_clip(reader := next(iter(node.users)))
        end, bounds = (reader, clip[1]) if clip else (node, NO_BOUNDS)
        rewriter.move_before(end)
        arguments = projection_arguments([gate_linear, up_linear], gate_bounds + up_bounds + bounds)
        rewriter.replace(end, rewriter.emit(GatedLinear, **arguments, activation=gate.kind))
        return
