"""Facts about a rewritten graph: what its leftover nodes do, and whether it can be replayed."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from encfuse.ops.op import OPS, Op
from encfuse.passes.freeze import target_name, written_by, written_storages
from encfuse.passes.nodes import constant, evaluate, hint, storage, tensors_in, value
from encfuse.passes.rewriter import AUTOCAST_REGIONS
from encfuse.passes.spellings import spelling_name


def copy_graph(graph: Graph) -> Graph:
    copy = Graph()
    copies: dict[Node, Node] = {}
    for node in graph.nodes:
        copies[node] = copy.node_copy(node, copies.__getitem__)
    return copy


def op_calls(graph: Graph) -> list[Op[Any]]:
    """Our ops in the graph, on example values."""
    return [
        OPS[node.target](*value(node.args), **value(node.kwargs))
        for node in graph.nodes
        if node.target in OPS
    ]


def is_weight(node: Node) -> bool:
    """Whether an input is a parameter or a buffer, which stays where it is from call to call."""
    example = value(node)
    if not isinstance(example, Tensor) or example._has_symbolic_sizes_strides:
        return False
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(example, torch.nn.Parameter) or bool(is_static)


def is_wrapped_float(node: Node) -> bool:
    """A Python float that may change reaches the graph as a tensor on the CPU, which `item` unwraps."""
    example = value(node)
    if node.op != "placeholder" or not isinstance(example, Tensor) or example.dim() or not example.is_cpu:
        return False
    return all(x.target == "item" and isinstance(value(x), torch.SymFloat) for x in node.users)


def _only_views(node: Node) -> bool:
    operands = {storage(tensor) for tensor in tensors_in(value(node.all_input_nodes))}
    return all(storage(tensor) in operands for tensor in tensors_in(value(node))) and not written_by(node)


def leftovers(graph: Graph) -> list[Node]:
    """The nodes that compute something and are not ours."""
    calls = (node for node in graph.nodes if node.op.startswith("call") and node.target not in OPS)
    return [node for node in calls if not _only_views(node)]


@dataclass
class Work:
    flops: int = 0
    operators: list[Any] = field(default_factory=list)


class _Recorder(TorchDispatchMode):
    def __init__(self, work: Work) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.work = work

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.work.operators.append(func)
        if func.overloadpacket in flop_registry:
            self.work.flops += flop_registry[func.overloadpacket](*args, **(kwargs or {}), out_val=result)
        return result


def _is_opaque(node: Node) -> bool:
    return isinstance(node.target, HigherOrderOperator) or node.op == "call_module"


def is_one_call(graph: Graph) -> bool:
    """Whether the graph holds none of our ops, and at most one of PyTorch's."""
    left = leftovers(graph)
    return not op_calls(graph) and len(left) <= 1 and not any(map(_is_opaque, left))


def _depends_on_data(node: Node) -> bool:
    symbolic = Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    leaves = torch.utils._pytree.tree_leaves(value(node))
    return any(isinstance(leaf, symbolic) and free_unbacked_symbols(leaf) for leaf in leaves)


def work_of(node: Node) -> Work:
    """Run a leftover node on its example values, to see the ATen operators beneath it."""
    work = Work()
    if spelling_name(node) == "scaled_dot_product_attention":  # its operators differ by device
        arguments = dict(zip(("query", "key", "value", "attn_mask", "dropout_p"), node.args, strict=False))
        arguments |= node.kwargs
        query, key = value(arguments["query"]), value(arguments["key"])
        random = constant(arguments.get("dropout_p", 0)) != 0
        return Work(4 * query.numel() * key.shape[-2], [torch.ops.aten.rand.default] if random else [])
    if _is_opaque(node) or _depends_on_data(node) or not (results := tensors_in(value(node))):
        return work
    written = {id(tensor) for tensor in written_by(node)}
    operands = value((node.args, dict(node.kwargs)))
    with contextlib.ExitStack() as contexts:
        for region in node.meta.get(AUTOCAST_REGIONS, ()):
            contexts.enter_context(torch.autocast(*region))
        contexts.enter_context(getattr(results[0], "fake_mode", contextlib.nullcontext()))
        args, kwargs = torch.utils._pytree.tree_map_only(
            Tensor, lambda x: x.detach().clone() if id(x) in written else x, operands
        )
        with _Recorder(work):
            evaluate(node.target, args, kwargs)
    return work


def _obstacle_in(node: Node, device: torch.device) -> str | None:
    if _is_opaque(node):
        return f"it calls {target_name(node)}"
    if any(isinstance(x, torch.Stream | torch.Event) for x in value([node, *node.all_input_nodes])):
        return "it uses streams or events of its own"
    if isinstance(node.target, OpOverload | OpOverloadPacket) and not tensors_in(value(node)):
        name = str(node.target)
        if not name.startswith(("aten.", "prim.", "prims.")):
            return f"it calls {name}, which returns no tensor and may work on the host"
    if _depends_on_data(node):
        return "a shape or a number in it depends on data"
    touched = [x for x in (node, *node.all_input_nodes) if not is_wrapped_float(x)]
    if any(tensor.device != device for tensor in tensors_in(value(touched))):
        return "it works on the host or on several devices"
    return None


def _obstacle_beneath(node: Node) -> str | None:
    for operator in work_of(node).operators:
        if torch.Tag.nondeterministic_seeded in operator.tags:
            return "it draws random numbers"
        if operator.namespace not in ("aten", "prim", "prims", "encfuse"):
            return f"it calls {operator.name()}, which may work on the host"
    return None


def replay_obstacle(graph: Graph) -> str | None:
    """Why a CUDA graph could not stand in for this graph, if anything."""
    inputs = [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]
    input_memory = {storage(tensor) for tensor in tensors_in(value(inputs))}
    outputs = tensors_in(value(graph.output_node().args))
    if not outputs:
        return "it returns no tensor"
    if any(type(tensor).__name__ != "FakeTensor" for tensor in tensors_in(value(inputs)) + outputs):
        return "it has a tensor subclass as an input or an output"
    if input_memory & written_storages(graph) or any(
        "_norm" in target_name(x) and _trains(x) for x in graph.nodes
    ):
        return "it writes to its inputs"
    if any(storage(tensor) in input_memory for tensor in outputs):
        return "it returns a view of an input"
    if any(tensor.requires_grad for tensor in outputs):
        return "it needs gradients"
    calls = (node for node in graph.nodes if node.op.startswith("call") and node.target not in OPS)
    obstacles = (_obstacle_in(node, outputs[0].device) for node in calls)
    return next(filter(None, obstacles), None) or next(
        filter(None, map(_obstacle_beneath, leftovers(graph))), None
    )


def _trains(norm: Node) -> bool:
    """Batch and instance norms update their running statistics without saying so in their schema."""
    flags = (*norm.args, *norm.kwargs.values())
    return target_name(norm) in ("batch_norm", "instance_norm") and any(flag is True for flag in flags)


def traced_bytes(tensor: Tensor) -> int:
    return hint(tensor.untyped_storage().nbytes())


def peak_bytes(graph: Graph) -> int:
    """The most memory that intermediate values hold at once, at the sizes that were traced."""
    weights = {storage(value(node)) for node in graph.nodes if node.op == "placeholder" and is_weight(node)}
    live: dict[int, int] = {}
    peak = 0
    first_seen = {storage(x): node for node in reversed(graph.nodes) for x in tensors_in(value(node))}
    for node in reversed(graph.nodes):
        touched = tensors_in(value([node, *node.all_input_nodes]))
        live |= {storage(x): traced_bytes(x) for x in touched if storage(x) not in weights}
        peak = max(peak, sum(live.values()))
        live = {memory: size for memory, size in live.items() if first_seen[memory] is not node}
    return peak
