"""`x + linear(linear(layer_norm(x), activation))` -> `mlp(x, ...)`, and the next norm with it."""

from torch.fx import Node

from encfuse.ops.linear import Linear
from encfuse.ops.mlp import Mlp
from encfuse.passes.layer_norm import match_plain_norm, next_norm, norm_arguments
from encfuse.passes.nodes import read_once
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import match_op


def fuse_mlp(node: Node, rewriter: Rewriter) -> None:
    down = match_op(node, Linear)
    up = down and match_op(down["input"], Linear)
    norm = up and match_plain_norm(up["input"])
    if not (down and up and norm and read_once(down["input"], up["input"])):
        return
    if norm["dtype"]:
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
