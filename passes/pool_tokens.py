"""`((one_hot(index) / n).mT @ x.masked_fill(padding, 0).float()).to(x.dtype)` -> `pool_tokens(x, index)`."""

from torch.fx import Node

from encfuse.ops.pool_tokens import PoolTokens
from encfuse.passes.nodes import axis, constant, is_tensor, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import before_swap, beneath_widening, match, match_cast


def recognise_pooling(node: Node, rewriter: Rewriter) -> None:
    product = match(match_cast(node) or node, "matmul")
    weights = product and before_swap(product.input, -1, -2)
    if not (product and weights):
        return
    average = match(match_cast(weights) or weights, "div")
    count = average and constant(average.other)
    one_hot = average and match(beneath_widening(average.input), "one_hot")
    if not (one_hot and count):
        return

    tokens, ignored = beneath_widening(product.other), None
    fill = match(tokens, "masked_fill")
    column = (
        fill and not is_tensor(fill.value) and constant(fill.value) == 0 and match(fill.mask, "unsqueeze")
    )
    if fill and column and axis(column.dim, fill.mask) == -1:
        tokens, ignored = fill.input, column.input
    if value(tokens).dtype != value(node).dtype:
        return
    arguments = {"index": one_hot.input, "pools": one_hot.num_classes, "scale": 1 / count, "ignored": ignored}
    rewriter.replace(node, rewriter.emit(PoolTokens, input=tokens, **arguments))
