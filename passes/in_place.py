"""`hidden.add_(x)` -> `hidden + x`, where nothing else can see `hidden`'s memory."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from encfuse.passes.freeze import written_by
from encfuse.passes.nodes import is_tensor, refresh, same_layout, storage, tensors_in, value

_FUNCTIONAL: dict[Any, Any] = {
    "copy_": torch.clone,  # how Dynamo hands over the result of an in-place collective
    "masked_fill_": torch.masked_fill,
    "add_": torch.add,
    "sub_": torch.sub,
    "mul_": torch.mul,
    "div_": torch.div,
    "relu_": F.relu,
    operator.iadd: operator.add,
    operator.isub: operator.sub,
    operator.imul: operator.mul,
    operator.itruediv: operator.truediv,
    F.relu: F.relu,
    F.silu: F.silu,
}


def _make_functional(node: Node, target: Node) -> Any:
    """Return the new example value, or None if the out-of-place form would give another dtype or layout."""
    function = _FUNCTIONAL[node.target]
    args, kwargs = ((target,), {}) if function in (F.relu, F.silu) else (node.args, node.kwargs)
    if function is torch.clone:
        if len(args) < 2 or not is_tensor(args[1]) or value(args[1]).device != value(target).device:
            return None
        args, kwargs = args[1:2], {}
    result = function(*value(args), **value(kwargs))
    before = value(target)
    if (type(result), result.dtype) != (type(before), before.dtype) or not same_layout(result, before):
        return None
    target.replace_all_uses_with(node, delete_user_cb=lambda reader: reader > node)
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, kwargs
    node.meta["example_value"] = result
    return result


def make_functional(graph: Graph) -> None:
    writers = [node for node in graph.nodes if node.target in _FUNCTIONAL and written_by(node)]
    if not writers:
        return
    # Memory that only its maker and a chain of such writes return has no view until the last of them.
    holders: dict[int, list[Node]] = {}
    for node in graph.nodes:
        for memory in {storage(x) for x in tensors_in(value(node))}:
            holders.setdefault(memory, []).append(node)
    other_writes = {storage(x) for node in graph.nodes if node not in writers for x in written_by(node)}
    chains: dict[int, list[Node]] = {}
    for node in writers:
        chains.setdefault(storage(value(node)), []).append(node)
    for memory, chain in chains.items():
        maker = chain[0].args[0]
        if not (isinstance(maker, Node) and is_tensor(maker) and maker.op.startswith("call")):
            continue
        views = holders[memory][len(chain) + 1 :]
        if holders[memory] != [maker, *chain, *views] or memory in other_writes or value(maker).requires_grad:
            continue
        for node in chain:
            result = _make_functional(node, maker)
            if result is None:
                # The write stays, and now lands in the memory of the last value that was made functional.
                for later in chain[chain.index(node) :]:
                    later.meta["example_value"] = value(maker)
                break
            maker = node
        for view in (x for x in views if x.op.startswith("call")):
            refresh(view)
