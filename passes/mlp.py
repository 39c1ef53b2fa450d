"""`x + linear(linear(layer_norm(x), activation))` -> `mlp(x, ...)`, and the next norm with it."""

from torch.fx import Node

from encfuse.ops.linear import Linear
from encfuse.ops.mlp import Mlp
from encfuse.passes.layer_norm import match_plain_norm, next_norm, norm_arguments
from encfuse.passes.nodes import read_once, same_sizes, value
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import match_op


def fuse_mlp(node: Node, rewriter: Rewriter) -> None:
    down = match_op(node, Linear)
    up = down and match_op(down["input"], Linear)
    norm = up and match_plain_norm(up["input"])
    if not (down and up and norm and read_once(down["input"], up["input"])):
        return
    if norm["dtype"] or down["gain"]:
        return
    if down["residual"] is not norm["input"] or down["activation"] != "none" or up["residual"] is not None:
        return
    follower, following = next_norm(node) or (None, {})
    if not follower or following["dtype"]:
        follower, following = None, {"weight": None, "bias": None, "eps": None}
    results = rewriter.emit(
        Mlp,
        input=norm["input"],
        up_weight=up["weight"],
        up_bias=up["bias"],
        activation=up["activation"],
        down_weight=down["weight"],
        down_bias=down["bias"],
        **norm_arguments(norm),
        **{f"next_{name}": following[name] for name in ("weight", "bias", "eps")},
    )
    if follower:
        rewriter.replace(follower, rewriter.pick(results, 1))
    if not node._erased:
        rewriter.replace(node, rewriter.pick(results, 0))


def fuse_projection(node: Node, rewriter: Rewriter) -> None:
    """`mlp(x + linear(attended))` -> `mlp(x, attended)`."""
    mlp = match_op(node, Mlp)
    out = mlp and not mlp["attended"] and read_once(mlp["input"]) and match_op(mlp["input"], Linear)
    if not (mlp and out and out["residual"]) or out["activation"] != "none" or out["gain"] or out["scales"]:
        return
    is_like_total = same_sizes(value(out["input"]).shape, value(mlp["input"]).shape)
    if (
        not is_like_total
        or value(out["input"]).dtype != value(mlp["input"]).dtype
        or not Mlp(**value(mlp)).can_fuse()
    ):
        return
    mlp |= {
        "input": out["residual"],
        "attended": out["input"],
        "out_weight": out["weight"],
        "out_bias": out["bias"],
    }
    for old, new in rewriter.paired_results(node, rewriter.emit(Mlp, **mlp)):
        rewriter.replace(old, new)
