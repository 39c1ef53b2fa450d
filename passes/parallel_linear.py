"""`q, k, v = linear(x, wq), linear(x, wk), linear(x, wv)` -> `parallel_linear(x, [wq, wk, wv])`."""

from torch.fx import Node

from encfuse.ops.parallel_linear import ParallelLinear
from encfuse.ops.product import MAX_PRODUCTS
from encfuse.passes.linear import match_plain_linear
from encfuse.passes.nodes import same_sizes, value
from encfuse.passes.rewriter import Rewriter


def fuse_parallel_linear(node: Node, rewriter: Rewriter) -> None:
    if not (first := match_plain_linear(node)):
        return
    siblings = [
        (reader, linear)
        for reader in sorted(first["input"].users)
        if reader >= node
        and (linear := match_plain_linear(reader))
        and (linear["input"], linear["scales"]) == (first["input"], first["scales"])
        and same_sizes(value(linear["weight"]).shape, value(first["weight"]).shape)
    ][:MAX_PRODUCTS]
    if len(siblings) < 2:
        return
    results = rewriter.emit(
        ParallelLinear,
        input=first["input"],
        weights=[linear["weight"] for _, linear in siblings],
        biases=[linear["bias"] for _, linear in siblings],
        scales=first["scales"],
    )
    picks = [rewriter.pick(results, index) for index in range(len(siblings))]
    for (reader, _), pick in zip(siblings, picks, strict=True):
        rewriter.replace(reader, pick)
