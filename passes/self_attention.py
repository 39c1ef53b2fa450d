"""Where one kernel can do both, attention takes in the projections that only it reads.

before: attention(*heads(parallel_linear(x, weights)))    window_attention(*linear(x, weight).chunk(3, -1))
after:  heads(self_attention(x, weights))                 window_self_attention(x, [weight])
"""

from typing import Any

from torch import Tensor
from torch.fx import Node

from encfuse.ops.attention import Attention
from encfuse.ops.op import OPS
from encfuse.ops.parallel_linear import ParallelLinear
from encfuse.ops.self_attention import SelfAttention
from encfuse.ops.window_attention import WindowAttention
from encfuse.ops.window_self_attention import WindowSelfAttention
from encfuse.passes.linear import match_plain_linear
from encfuse.passes.nodes import same_sizes, value
from encfuse.passes.probe import Probe, ravel, sample, shape_of
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import feeds_only, match, match_op

_OPERANDS = ("query", "key", "value")


def _product_behind(node: Node) -> tuple[Node, dict[str, Any]] | None:
    """Through any views: the product that makes a value, and its arguments as `parallel_linear` has them."""
    while node.target not in OPS and node.args and isinstance(node.args[0], Node):
        node = node.args[0]
    if linear := match_plain_linear(node):
        return node, linear | {"weights": [linear["weight"]], "biases": [linear["bias"]]}
    return (node, products) if (products := match_op(node, ParallelLinear)) else None


def _fills_operands(
    product: Node, attention: dict[str, Any], at: list[Tensor], rows: Tensor, columns: Tensor
) -> bool:
    """Whether the elements `at` of Q, K and V are these rows and columns of the product's three parts."""
    for part, name in enumerate(_OPERANDS):
        origin = Probe.at(attention[name], *at).origin()
        width, pick = shape_of(origin.node)[-1], match(origin.node, "getitem")
        if origin.node is product:
            first_column = part * width // 3
        elif pick and (pick.input, pick.index) == (product, part):
            first_column = 0
        else:
            return False
        if not origin.is_at(rows * width + first_column + columns):
            return False
    return True


def _projection_arguments(
    node: Node, attention: dict[str, Any], channels: int
) -> tuple[Node, dict[str, Any]] | None:
    if not (found := _product_behind(attention["query"])):
        return None
    product, arguments = found
    is_three = (
        len(arguments["weights"]) != 2 and sum(len(value(x)) for x in arguments["weights"]) == 3 * channels
    )
    is_square = same_sizes(*(value(attention[name]).shape for name in ("query", "key")))
    if not is_three or not is_square or arguments["live_rows"] or not feeds_only(product, node):
        return None
    return product, {name: arguments[name] for name in ("input", "weights", "biases", "scales")}


def fuse_self_attention(node: Node, rewriter: Rewriter) -> None:
    attention = match_op(node, Attention)
    if not attention or any(attention[name] for name in ("bias", "lower", "upper", "offsets")):
        return
    _, heads, length, size = shape = shape_of(node)
    if not (found := _projection_arguments(node, attention, heads * size)):
        return
    product, arguments = found
    arguments |= {name: attention[name] for name in ("scale", "causal", "key_mask", "empty_rows")}
    if not same_sizes(value(arguments["input"]).shape[:-1], value(node).shape[::2]):
        return
    if not SelfAttention(**value(arguments), heads=heads).may_be_one_kernel():
        return
    batch, head, token, channel = at = sample(shape)
    if _fills_operands(product, attention, at, batch * length + token, head * size + channel):
        tokens = rewriter.emit(SelfAttention, **arguments, heads=heads)
        in_heads = rewriter.call("unflatten", tokens, 2, (heads, size))
        rewriter.replace(node, rewriter.call("transpose", in_heads, 1, 2))


def _pads_with_biases(attention: dict[str, Any], biases: list[Node | None]) -> bool:
    """As the rule that recognises window attention leaves them."""
    if not (attention["height"] % attention["window"] or attention["width"] % attention["window"]):
        return True
    paddings = [attention[f"{name}_padding"] for name in _OPERANDS]
    if len(biases) == 3 or biases[0] is None:
        return paddings == (biases * 3)[:3]
    channels = shape_of(biases[0])[0] // 3
    slices = [(biases[0], (..., slice(part * channels, (part + 1) * channels))) for part in range(3)]
    return [(pick := match(x, "getitem")) and (pick.input, pick.index) for x in paddings] == slices


def fuse_window_self_attention(node: Node, rewriter: Rewriter) -> None:
    if not (attention := match_op(node, WindowAttention)):
        return
    shape = shape_of(node)
    if not (found := _projection_arguments(node, attention, shape[-1])):
        return
    product, arguments = found
    if arguments.pop("scales") or not same_sizes(
        value(arguments["input"]).shape[:-1], value(node).shape[:-1]
    ):
        return
    arguments |= {name: x for name, x in attention.items() if not name.startswith(_OPERANDS)}
    if not WindowSelfAttention(**value(arguments)).may_be_one_kernel():
        return
    at = sample(shape)
    rows = ravel(at[:-1], shape[:-1])
    if _pads_with_biases(attention, arguments["biases"]) and _fills_operands(
        product, attention, at, rows, at[-1]
    ):
        rewriter.replace(node, rewriter.emit(WindowSelfAttention, **arguments))
