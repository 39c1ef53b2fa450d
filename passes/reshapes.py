"""Move reshapes out from between nodes that could fuse."""

import operator
from typing import Any

from torch.fx import Node

from encfuse.ops.layer_norm import LayerNorm
from encfuse.ops.linear import Linear
from encfuse.ops.op import OPS
from encfuse.passes.nodes import is_tensor, read_once, same_sizes, storage, value
from encfuse.passes.rewriter import Decline, Rewriter
from encfuse.passes.sizes import as_arguments
from encfuse.passes.spellings import RESHAPES, VIEWS, before_swap, either_order, match, match_op

_ROW_BY_ROW = (Linear, LayerNorm)


def row_sources(node: Any) -> list[Any]:
    """The node, and then each earlier one that has the same rows in another shape or layout."""
    call = match(node, *RESHAPES, "contiguous", "restride", "clone")
    keeps_rows = call and same_sizes(value(node).shape[-1:], value(call.input).shape[-1:])
    return [node, *row_sources(call.input)] if call and keeps_rows else [node]


def reshaped(node: Node, shape: Any, rewriter: Rewriter) -> Node:
    for source in reversed(row_sources(node)):
        if same_sizes(value(source).shape, shape):
            found: Node = source
            return found
    sizes = as_arguments(shape, rewriter.graph)
    if sizes.count(-1) > 1:
        raise Decline("a reshape with symbolic sizes lies before it")
    return rewriter.call("reshape", node, sizes)


def sink_reshape(node: Node, rewriter: Rewriter) -> None:
    """`op(reshape(producer(x)))` -> `reshape(op(producer(x)))`, for ops that treat every row alike."""
    if (op := OPS.get(node.target)) not in _ROW_BY_ROW or not op or not (arguments := match_op(node, op)):
        return
    source = row_sources(arguments["input"])[-1]
    if source is arguments["input"] or OPS.get(source.target) not in _ROW_BY_ROW:
        return
    shape = value(node).shape
    if residual := arguments["residual"]:
        arguments["residual"] = reshaped(residual, (*value(source).shape[:-1], shape[-1]), rewriter)
    rewriter.replace(node, reshaped(rewriter.emit(op, **arguments | {"input": source}), shape, rewriter))


def add_before_reshape(node: Node, rewriter: Rewriter) -> None:
    """`(scores.view(shape) + mask).view_as(scores)` -> `scores + mask.expand(shape).reshape_as(scores)`."""
    back = match(node, *RESHAPES)
    total = back and read_once(back.input) and match(back.input, "add")
    if not total or not any(match(reader, "softmax") for reader in node.users):
        return
    shape = value(total.node).shape
    for viewed, mask in either_order(total):
        view = is_tensor(mask) and match(viewed, *RESHAPES)
        if not view or not same_sizes(value(view.input).shape, value(node).shape):
            continue
        if -1 not in (sizes := as_arguments(shape, rewriter.graph)):
            spread = reshaped(rewriter.call("expand", mask, sizes), value(node).shape, rewriter)
            rewriter.replace(node, rewriter.call(operator.add, view.input, spread))
            return


def cancel_transposes(node: Node, rewriter: Rewriter) -> None:
    """The two that surround a layer which takes its batch second."""
    call = match(node, "transpose")
    if call and value(node).dim() == 3 and (source := before_swap(before_swap(node, -3, -2), -3, -2)):
        rewriter.replace(node, source)


def without_copies(node: Node, rewriter: Rewriter) -> Node:
    """The same views of a tensor, such as a third of a packed projection, from before it was copied."""
    steps: list[Any] = []
    source = node
    while call := match(source, "contiguous", *VIEWS):
        if not is_tensor(call.input) or any(map(is_tensor, source.all_input_nodes[1:])):
            break
        steps.insert(0, call)
        source = call.input
    if not any(step.name == "contiguous" for step in steps):
        return node
    view = source
    for step in steps:
        if step.name != "contiguous":
            view = rewriter.redo(step, view)
    is_readable = storage(value(view)) == storage(value(source)) and same_sizes(
        value(view).stride()[-1:], [1]
    )
    return view if is_readable else node
