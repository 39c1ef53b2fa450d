"""Attention's operands, `rotate(rms_norm(clip(linear(x)).view(heads)))` -> `qkv_heads(...)`."""

from torch.fx import Node

from encfuse.ops.attention import Attention
from encfuse.ops.qkv_heads import QkvHeads
from encfuse.passes.clipping import match_projection, projection_arguments
from encfuse.passes.layer_norm import match_plain_norm
from encfuse.passes.nodes import read_once, same_sizes, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.rotary import match_rotary
from encfuse.passes.spellings import before_swap, match, match_cast, match_op


def fuse_qkv_heads(node: Node, rewriter: Rewriter) -> None:
    if not (attention := match_op(node, Attention)):
        return
    heads = [x for name in ("query", "key", "value") if (x := before_swap(attention[name], -2, -3))]
    if len(heads) != 3:
        return
    query, key = (match_rotary(match_cast(x) or x) for x in heads[:2])
    if not query or not key or (query.cos, query.sin, query.segments) != (key.cos, key.sin, key.segments):
        return

    linears, bounds, norms = [], [], []
    for normed in (query.heads, key.heads, heads[2]):
        norm = match_plain_norm(normed, centred=False)
        split = norm and read_once(norm["input"]) and match(norm["input"], "reshape", "unflatten")
        projection = split and read_once(split.input) and match_projection(split.input)
        if not (
            norm
            and split
            and projection
            and same_sizes(value(split.input).shape[:-1], value(normed).shape[:-2])
        ):
            return
        linears.append(projection[0])
        bounds += projection[1]
        norms.append(norm)
    if len({norm["eps"] for norm in norms}) != 1:
        return

    dtype = value(heads[2]).dtype  # autocast leaves the norms' weights and the angles in fp32
    results = rewriter.emit(
        QkvHeads,
        **projection_arguments(linears, bounds),
        norm_weights=[rewriter.cast(norm["weight"], dtype) for norm in norms],
        eps=norms[0]["eps"],
        cos=rewriter.cast(query.cos, dtype),
        sin=rewriter.cast(query.sin, dtype),
        segments=query.segments,
    )
    operands = {
        name: rewriter.call("transpose", rewriter.pick(results, index), 1, 2)
        for index, name in enumerate(("query", "key", "value"))
    }
    rewriter.replace(node, rewriter.emit(Attention, **attention | operands))
