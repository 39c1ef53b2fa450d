"""Run products in FP8, and quantise their inputs in the kernels that make them.

before: linear(linear(layer_norm(x), up, activation), down)
after:  linear(*linear_quantise(*quantise(x, norm), up, activation), down)
"""

from torch.fx import Node

from encfuse.ops.gated_linear import GatedLinear
from encfuse.ops.layer_norm import LayerNorm
from encfuse.ops.layout import row_count
from encfuse.ops.linear import Linear
from encfuse.ops.linear_quantise import LinearQuantise
from encfuse.ops.op import OPS
from encfuse.ops.quantise import Quantise
from encfuse.passes.groups import PRODUCTS, product_operands
from encfuse.passes.layer_norm import norm_arguments
from encfuse.passes.nodes import GROUP, read_once, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import beneath_layout, match_op, op_arguments

# By bytes and FLOPs, quantising a weight on every call costs what FP8 saves on 1000 to 2500 rows.
FEWEST_ROWS = 4096
# Below this, memory bounds a product.
FEWEST_CHANNELS = 384

_SHARED = "encfuse_quantised_here"


def _quantised(input: Node, rewriter: Rewriter) -> list[Node]:
    """Q, K and V share it."""
    known = next((x for x in beneath_layout(input).users if x.meta.get(_SHARED)), None)
    if known:
        return sorted(known.users)
    both = rewriter.emit(Quantise, input=input)
    both.meta[_SHARED] = True
    return [rewriter.pick(both, index) for index in range(2)]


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
    if not is_read_by_linears:  # no other op takes a scale for each block of a row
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


def fuse_quantise(node: Node, rewriter: Rewriter) -> None:
    if not (call := match_op(node, Quantise)) or call["eps"] is not None or not read_once(call["input"]):
        return
    readers = [reader for pick in node.users for reader in pick.users]
    is_read_by_linears = all(match_op(reader, Linear) for reader in readers)
    if fused := _emit_with_producer(call["input"], is_read_by_linears, rewriter):
        for old, new in rewriter.paired_results(node, fused):
            old.replace_all_uses_with(new)  # the scales may change their shape
            rewriter.erase(old)
