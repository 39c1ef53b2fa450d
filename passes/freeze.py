"""Mark the nodes that no rule may touch.

The Dynamo graph is not functional. A node that reads or makes memory which anything in the graph writes is
frozen, so every other node can be moved, merged or dropped without regard to order.
"""

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from encfuse.passes.nodes import FROZEN, LEFT_BECAUSE, storage, tensors_in, value
from encfuse.passes.rewriter import AUTOCAST_REGIONS, GRAD_ENABLED

NEEDS_GRADIENTS = "it needs gradients; call the model under torch.no_grad()"
_AUGMENTED = {
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "imod",
    "ipow",
    "iand",
    "ior",
    "ixor",
    "imatmul",
}
_AUGMENTED |= {"ilshift", "irshift", "setitem"}


def target_name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", str(node.target))


def _may_write_any_operand(node: Node) -> bool:
    target = node.target
    if isinstance(target, OpOverloadPacket):
        return any(getattr(target, name)._schema.is_mutable for name in target.overloads())
    if isinstance(target, OpOverload):
        return target._schema.is_mutable
    if target_name(node) in ("embedding", "embedding_bag"):
        return node.kwargs.get("max_norm", node.args[3] if len(node.args) > 3 else None) is not None
    return isinstance(target, HigherOrderOperator) or node.op == "call_module"


def written_by(node: Node) -> list[torch.Tensor]:
    if node.op in ("placeholder", "get_attr", "output"):
        return []
    if _may_write_any_operand(node):
        return tensors_in(value(node.all_input_nodes))
    name = target_name(node)
    in_place = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_", "is_")
    if in_place or name.strip("_") in _AUGMENTED:
        return tensors_in(value(node.args[:1]))
    # `inplace=True` and `out=` show as a result that is one of the operands, and whose version has moved.
    operands = {storage(tensor) for tensor in tensors_in(value(node.all_input_nodes))}
    if (
        name in ("relu", "silu", "dropout")
        or {"inplace", "out"} & node.kwargs.keys()
        or any(x is True for x in node.args)
    ):
        return [x for x in tensors_in(value(node)) if storage(x) in operands and _has_been_written(x)]
    return []


def _has_been_written(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() or tensor._version > 0


def written_storages(graph: Graph) -> set[int]:
    return {storage(tensor) for node in graph.nodes for tensor in written_by(node)}


def _reason_to_freeze(node: Node, written: set[int]) -> str | None:
    results = tensors_in(value(node))
    tensors = results + tensors_in(value(node.all_input_nodes))
    if any(type(tensor) is not FakeTensor or tensor.layout != torch.strided for tensor in tensors):
        return "an operand is a tensor subclass, such as a quantised weight"
    if node.meta[GRAD_ENABLED] and any(tensor.requires_grad for tensor in results):
        return NEEDS_GRADIENTS
    if any(storage(tensor) in written for tensor in tensors):
        return "its memory is written in place"
    if any(tensor._has_symbolic_sizes_strides and free_unbacked_symbols(tensor) for tensor in tensors):
        return "its shape depends on data"
    return None


def freeze(graph: Graph) -> None:
    written = written_storages(graph)
    grad_enabled = torch.is_grad_enabled()
    regions: list[tuple[object, ...]] = []
    for node in graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            grad_enabled = bool(node.args[0])
        elif node.target is _enter_autocast:
            regions = [*regions, node.args]
        elif node.target is _exit_autocast:
            regions = regions[:-1]
        node.meta[GRAD_ENABLED], node.meta[AUTOCAST_REGIONS] = grad_enabled, regions
        if node.op.startswith("call") and (reason := _reason_to_freeze(node, written)):
            node.meta[FROZEN], node.meta[LEFT_BECAUSE] = True, reason
