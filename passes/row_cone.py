"""Find the part of a graph that works token by token for one reader, and rebuild it on fewer tokens."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

from encfuse.ops.attention import Attention
from encfuse.ops.op import OPS
from encfuse.passes.nodes import FROZEN, is_tensor, nodes_in, same_sizes, tensors_in, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import RESHAPES, before_swap, match, match_cast, match_op, op_arguments

# Tokens lie as (batch, tokens, ...), or around attention as (batch, heads, tokens, head size).
TOKENS, IN_HEADS = 1, 2

_ROW_BY_ROW_OPS = {
    *("linear", "linear_norm", "linear_quantise", "parallel_linear", "gated_linear", "qkv_heads", "mlp"),
    *("layer_norm", "sandwich_norm", "quantise", "quick_gelu", "geglu"),
}
_ROW_ARGUMENTS = ("input", "inputs", "residual", "attended", "scales", "cos", "sin")
PACKING_ARGUMENTS = ("live_rows", "offsets")
_ELEMENTWISE = ("add", "sub", "mul", "div", "clamp", "gelu", "relu", "silu", "sigmoid", "tanh")
_COPIES = ("contiguous", "restride", "clone")

type Attended = Callable[[dict[str, Any]], tuple[str, ...]]
"""From attention's arguments, those that may lose the tokens that its result loses."""
type FinishOp = Callable[[dict[str, Any]], dict[str, Any]]
"""From an op's arguments on the selected tokens, those that must change too."""


@dataclass
class _Step:
    """How a node reads its operands: token by token, along an axis, or whole."""

    by_token: dict[Node, int]
    whole: set[Node] = field(default_factory=set)
    names: tuple[str, ...] = ()  # of an op's arguments that are read by token


def _op_step(node: Node, names: tuple[str, ...], token_axis: int) -> _Step:
    arguments = op_arguments(node)
    by_token = nodes_in([arguments.pop(name, None) for name in names])
    return _Step(dict.fromkeys(by_token, token_axis), set(nodes_in(arguments)), names)


def _swaps_heads_and_tokens(node: Node) -> bool:
    if call := match(node, "permute"):
        return tuple(call.dims) == (0, 2, 1, 3)
    return bool(before_swap(node, -3, -2) and value(node).dim() == 4)


def _keeps_rows(node: Node) -> bool:
    """Whether a view leaves the batch and the tokens as they are."""
    call: Any = match(node, *RESHAPES, "chunk", "split", "getitem")
    if not call:
        return False
    if call.name == "getitem":
        is_last_dimension = isinstance(call.index, tuple) and len(call.index) == 2 and call.index[0] is ...
        return not is_tensor(call.input) or (is_last_dimension and isinstance(call.index[1], slice))
    before = value(call.input).shape
    return len(before) > 2 and all(
        x.dim() > 2 and same_sizes(x.shape[:2], before[:2]) for x in tensors_in(value(node))
    )


def _elementwise_step(node: Node, token_axis: int) -> _Step | None:
    shape, step = value(node).shape, _Step({})
    for operand in filter(is_tensor, node.all_input_nodes):
        own = value(operand).shape
        if len(own) == len(shape) and same_sizes(own[: token_axis + 1], shape[: token_axis + 1]):
            step.by_token[operand] = token_axis
        elif len(own) < len(shape) - token_axis:
            step.whole.add(operand)
        else:
            return None
    return step


def _step(node: Node, token_axis: int, attended: Attended) -> _Step | None:
    is_packed = node.target in OPS and any(map(op_arguments(node).get, PACKING_ARGUMENTS))
    if FROZEN in node.meta or is_packed:
        return None
    source: Any = node.args[0] if node.args else None
    if attention := match_op(node, Attention):
        names = attended(attention) if token_axis == IN_HEADS else ()
        return _op_step(node, names, IN_HEADS) if names else None
    if match(node, *_ELEMENTWISE, *_COPIES) or match_cast(node):
        return _elementwise_step(node, token_axis)
    if _swaps_heads_and_tokens(node):
        return source and _Step({source: TOKENS + IN_HEADS - token_axis})
    if token_axis != TOKENS:
        return None
    if node.target in OPS:
        is_row_by_row = OPS[node.target].name in _ROW_BY_ROW_OPS
        return _op_step(node, _ROW_ARGUMENTS, TOKENS) if is_row_by_row else None
    return _Step({source: TOKENS}) if source and _keeps_rows(node) else None


class Cone:
    """The nodes that `reader` alone reads, through `root`, each token for itself."""

    def __init__(self, root: Node, reader: Node, attended: Attended) -> None:
        self.root = root
        self.steps: dict[Node, _Step] = {}
        """From the last node to the first."""
        self._axes, barred = {root: TOKENS}, set[Node]()
        for node in reversed(root.graph.nodes):
            if node not in self._axes or node in barred:
                continue
            is_private = all(user is reader or user in self.steps for user in node.users)
            if is_private and (step := _step(node, self._axes[node], attended)):
                self.steps[node] = step
                barred |= step.whole
                barred |= {x for x, at in step.by_token.items() if self._axes.setdefault(x, at) != at}
        # One of several results is an edge itself, if its maker is not inside.
        for node, step in list(self.steps.items()):
            if not all(is_tensor(x) or x in self.steps for x in step.by_token):
                del self.steps[node]

    def sizes(self, rewriter: Rewriter) -> tuple[Any, Any]:
        """The batch and the length, from outside, so that asking for them keeps nothing inside alive."""
        node, token_axis = self.edge()[0]
        return rewriter.size(node, 0), rewriter.size(node, token_axis)

    def attentions(self) -> list[dict[str, Any]]:
        return [arguments for node in self.steps if (arguments := match_op(node, Attention))]

    def edge(self) -> list[tuple[Node, int]]:
        """The values that come in from outside, with their axes of tokens."""
        operands = (item for step in self.steps.values() for item in step.by_token.items())
        return list(dict.fromkeys(item for item in operands if item[0] not in self.steps))

    def rebuild(
        self,
        take: Callable[[Node], Node],
        finish_op: FinishOp,
        rewriter: Rewriter,
    ) -> Node:
        """`take` selects tokens from a value of the edge."""

        def swapped(node: Node, token_axis: int) -> Node:
            return node if token_axis == TOKENS else rewriter.call("transpose", node, 1, 2)

        made = {(node, at): swapped(take(swapped(node, at)), at) for node, at in self.edge()}
        for node, step in reversed(self.steps.items()):
            operands = {x: made[x, at] for x, at in step.by_token.items()}
            made[node, self._axes[node]] = _again(node, step, operands, finish_op, rewriter)
        return made[self.root, TOKENS]


def _again(
    node: Node, step: _Step, operands: dict[Node, Node], finish_op: FinishOp, rewriter: Rewriter
) -> Node:
    def renewed(arguments: Any) -> Any:
        return map_arg(arguments, lambda x: operands.get(x, x))

    if node.target in OPS:
        arguments = op_arguments(node)
        arguments |= {name: renewed(arguments[name]) for name in step.names if name in arguments}
        return rewriter.emit(OPS[node.target], **arguments | finish_op(arguments))
    if match(node, *RESHAPES):
        (source,) = operands.values()
        rows = rewriter.call("flatten", source, 2)
        sizes = tuple(map(int, value(node).shape[2:]))
        return rewriter.call("unflatten", rows, 2, sizes) if len(sizes) > 1 else rows
    return rewriter.call(node.target, *renewed(node.args), **renewed(node.kwargs))
