"""`total = linear(...); normed = layer_norm(total)` -> `total, normed = linear_norm(...)`."""

from torch.fx import Node

from encfuse.ops.linear import Linear
from encfuse.ops.linear_norm import LinearNorm
from encfuse.passes.layer_norm import match_plain_norm, norm_arguments
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import match_op


def fuse_linear_norm(node: Node, rewriter: Rewriter) -> None:
    norm = match_plain_norm(node)
    linear = norm and match_op(norm["input"], Linear)
    if not norm or not linear or linear.pop("activation") != "none" or linear.pop("scales"):
        return
    rewriter.move_before(norm["input"])
    both = rewriter.emit(LinearNorm, **linear, **norm_arguments(norm), norm_dtype=norm["dtype"])
    total, normed = rewriter.pick(both, 0), rewriter.pick(both, 1)
    rewriter.replace(norm["input"], total)
    rewriter.replace(node, normed)
