"""Drop what does nothing: dropout in evaluation, and casts, copies and reshapes that return their input."""

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, Node

from encfuse.passes.nodes import constant, is_tensor, refresh, same_layout, storage, tensors_in, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import SPLITS, VIEWS, match, spelled

_MAY_DO_NOTHING = ("to", "float", "half", "bfloat16", "bool", "contiguous", "reshape", "expand", "getitem")


def drop_idle_dropout(graph: Graph) -> None:
    """It returns its input, but its example value is a copy. So it goes before the search for writes."""
    copies: set[int] = set()
    for node in list(graph.nodes):
        call = match(node, "dropout")
        if call and (call.training is False or constant(call.p) == 0):
            if storage(value(node)) != storage(value(call.input)):
                copies.add(storage(value(node)))
            node.replace_all_uses_with(call.input)
            graph.erase_node(node)
        elif node.op.startswith("call") and copies.intersection(map(storage, tensors_in(value(node)))):
            refresh(node)


def detach_new_zeros(graph: Graph) -> None:
    """`x.new_zeros(...)` does not read `x`, so what is made of it can be a constant."""
    for node in graph.find_nodes(op="call_method", target="new_zeros"):
        if match(node, "new_zeros") and type(value(node)) is FakeTensor:
            like = {"dtype": value(node).dtype, "device": value(node).device}
            with graph.inserting_before(node):
                zeros = graph.call_function(torch.zeros, node.args[1:], like)
            node.replace_all_uses_with(zeros, propagate_meta=True)
            graph.erase_node(node)


def drop_unread(node: Node, rewriter: Rewriter) -> None:
    """A tensor that nothing reads would still count as a reader."""
    if not node.users and is_tensor(node) and (call := spelled(node)) and call.name != "dropout":
        rewriter.erase(node)


def drop_identity(node: Node, rewriter: Rewriter) -> None:
    if (call := match(node, *_MAY_DO_NOTHING)) and is_tensor(node) and is_tensor(call.input):
        before, after = value(call.input), value(node)
        returned = any(reader.op == "output" for reader in node.users)
        is_same = (
            storage(before) == storage(after) and before.dtype == after.dtype and same_layout(before, after)
        )
        if is_same and not returned:
            rewriter.replace(node, call.input)


def drop_unused_norm_type(node: Node, rewriter: Rewriter) -> None:
    """Under `dynamic=True` an embedding's `norm_type` arrives as a CPU tensor, though nothing uses it."""
    call = match(node, "embedding")
    if call and call.max_norm is None and isinstance(call.norm_type, Node):
        node.replace_input_with(call.norm_type, 2.0)  # type: ignore[arg-type]
        if not call.norm_type.users:
            rewriter.erase(call.norm_type)


def spell_out_restride(node: Node, rewriter: Rewriter) -> None:
    """A Python function as a node's target would bypass AOTAutograd's cache."""
    if call := match(node, "restride"):
        inverse = [call.order.index(dim) for dim in range(len(call.order))]
        packed = rewriter.call("contiguous", rewriter.call("permute", call.input, call.order))
        node.replace_all_uses_with(rewriter.call("permute", packed, inverse))
        rewriter.erase(node)


def refresh_view(node: Node, _: Rewriter) -> None:
    """The example value of a view of a replaced node still points into the old node's memory."""
    call = match(node, *VIEWS, *SPLITS)
    sources = call and {storage(x) for x in tensors_in(value(call.input))}
    if sources and not sources.issuperset(map(storage, tensors_in(value(node)))):
        refresh(node)
