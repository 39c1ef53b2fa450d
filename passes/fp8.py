"""Run products in FP8, and quantise their inputs in the kernels that make them.

before: linear(linear(layer_norm(x), up, activation), down)
after:  linear(*linear_quantise(*quantise(x, norm), up, activation), down)

before: linear(join_heads(attention(...)), out)
after:  linear(*join_heads(attention_quantise(...)), out)
"""

import math
from typing import Any

from torch.fx import Node

from encfuse.ops.attention import Attention
from encfuse.ops.attention_quantise import AttentionQuantise
from encfuse.ops.gated_linear import GatedLinear
from encfuse.ops.layer_norm import LayerNorm
from encfuse.ops.layout import row_count
from encfuse.ops.linear import Linear
from encfuse.ops.linear_quantise import LinearQuantise
from encfuse.ops.op import OPS
from encfuse.ops.quantise import Quantise
from encfuse.ops.self_attention import SelfAttention
from encfuse.ops.self_attention_quantise import SelfAttentionQuantise
from encfuse.passes.groups import PRODUCTS, product_operands
from encfuse.passes.layer_norm import norm_arguments
from encfuse.passes.nodes import GROUP, read_once, same_sizes, value
from encfuse.passes.probe import PADDING, Probe, ravel, sample, shape_of
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import beneath_layout, feeds_only, match_op, op_arguments

# By bytes and FLOPs, quantising a weight on every call costs what FP8 saves on 1000 to 2500 rows.
FEWEST_ROWS = 4096
# Below this, memory bounds a product.
FEWEST_CHANNELS = 384

_SHARED = "encfuse_quantised_here"


def _both(quantised: Node, rewriter: Rewriter) -> list[Node]:
    """The values and the scales."""
    return [rewriter.pick(quantised, index) for index in range(2)]


def _quantised(input: Node, rewriter: Rewriter) -> list[Node]:
    """Q, K and V share it."""
    known = next((x for x in beneath_layout(input).users if x.meta.get(_SHARED)), None)
    if known:
        return sorted(known.users)
    both = rewriter.emit(Quantise, input=input)
    both.meta[_SHARED] = True
    return _both(both, rewriter)


def use_fp8(node: Node, rewriter: Rewriter) -> None:
    op = OPS.get(node.target)
    if not op or op not in PRODUCTS or node.meta.get(GROUP) not in rewriter.settings.precision.fp8_groups:
        return
    (input, *more_inputs), weight = product_operands(node)
    # The last condition is a guard if the rows are symbolic, so that few rows get a graph of their own.
    if more_inputs or min(value(weight).shape) < FEWEST_CHANNELS or row_count(value(input)) < FEWEST_ROWS:
        return
    values, scales = _quantised(input, rewriter)
    operands = {"input": values} if op is Linear else {"inputs": [values]}
    rewriter.replace(node, rewriter.emit(op, **op_arguments(node) | operands | {"scales": scales}))


def _emit_with_producer(source: Node, is_read_by_linears: bool, rewriter: Rewriter) -> Node | None:
    if (norm := match_op(source, LayerNorm)) and norm["residual"] is None:
        return rewriter.emit(Quantise, input=norm["input"], **norm_arguments(norm), centred=norm["centred"])
    if not is_read_by_linears:
        return None
    if (up := match_op(source, Linear)) and (up.pop("residual"), up.pop("gain")) == (None, None):
        weights, biases = [up.pop("weight")], [up.pop("bias")]
        return rewriter.emit(LinearQuantise, **up, weights=weights, biases=biases)
    if (
        (up := match_op(source, GatedLinear))
        and not up.pop("bounds")
        and len(inputs := up.pop("inputs")) == 1
    ):
        return rewriter.emit(LinearQuantise, **up, input=inputs[0])
    return None


def _unnormed_input(node: Node) -> Node | None:
    call = match_op(node, Quantise)
    return call["input"] if call and call["eps"] is None and read_once(call["input"]) else None


def _is_read_by_linears(node: Node) -> bool:
    """No other op takes a scale for each block of a row."""
    return all(match_op(reader, Linear) for pick in node.users for reader in pick.users)


def _replace_results(node: Node, results: list[Node], rewriter: Rewriter) -> None:
    """The scales may change their shape."""
    picks: Any = list(node.users)
    for pick in picks:
        pick.replace_all_uses_with(results[pick.args[1]])
    for pick in picks:
        rewriter.erase(pick)


def fuse_quantise(node: Node, rewriter: Rewriter) -> None:
    source = _unnormed_input(node)
    if source and (fused := _emit_with_producer(source, _is_read_by_linears(node), rewriter)):
        _replace_results(node, _both(fused, rewriter), rewriter)


def _attention_in_order(tokens: Node) -> Node | None:
    """The attention whose elements these are, token by token and then head by head."""
    (index,) = sample((math.prod(shape_of(tokens)),))
    origin = Probe(tokens, index).origin()
    op = OPS.get(origin.node.target)
    if op not in (Attention, SelfAttention) or bool((origin.index == PADDING).any()):
        return None
    coordinates, shape = origin.coordinates(), shape_of(origin.node)
    order = (0, 2, 1, 3) if op is Attention else (0, 1, 2)
    places = ravel([coordinates[dim] for dim in order], [shape[dim] for dim in order])
    return origin.node if places.equal(index) else None


def fuse_attention_quantise(node: Node, rewriter: Rewriter) -> None:
    """Late, so that the other rules need to know only the attentions that do not quantise."""
    if not (tokens := _unnormed_input(node)) or not _is_read_by_linears(node):
        return
    if not (attention := _attention_in_order(tokens)) or not feeds_only(attention, node):
        return
    op = OPS[attention.target]
    quantising = AttentionQuantise if op is Attention else SelfAttentionQuantise
    results = _both(rewriter.emit(quantising, **op_arguments(attention)), rewriter)
    if op is Attention:
        results = [rewriter.call("flatten", rewriter.call("transpose", x, 1, 2), 2) for x in results]
    if value(tokens).dim() == 2:
        results = [rewriter.call("flatten", x, 0, 1) for x in results]
    if same_sizes(value(results[0]).shape, value(tokens).shape):
        _replace_results(node, results, rewriter)
