"""`clip(rms_norm(residual + rms_norm(clip(branch))))`, or part of it -> `sandwich_norm(...)`."""

from torch.fx import Node

from encfuse.ops.layer_norm import LayerNorm
from encfuse.ops.rows import MAX_COPIES
from encfuse.ops.sandwich_norm import SandwichNorm
from encfuse.passes.clipping import before_clip, match_clip
from encfuse.passes.layer_norm import next_norm
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import match_op


def fuse_sandwich(node: Node, rewriter: Rewriter) -> None:
    first = match_op(node, LayerNorm)
    if not first or first["centred"] or first["bias"] is not None or first["dtype"]:
        return
    input, input_bounds = before_clip(first["input"])
    last, following = next_norm(node, centred=False) or (node, None)
    if following and following["dtype"]:
        last, following = node, None
    clips = {x: clip[1] for x in sorted(last.users) if (clip := match_clip(x))}
    if len(clips) != len(last.users) or len(clips) > MAX_COPIES:
        clips = {}
    if not (any(input_bounds) or following or clips):
        return

    results = rewriter.emit(
        SandwichNorm,
        input=input,
        input_bounds=input_bounds if any(input_bounds) else [],
        output_bounds=[bound for bounds in clips.values() for bound in bounds],
        weight=first["weight"],
        eps=first["eps"],
        residual=first["residual"],
        next_weight=following and following["weight"],
        next_eps=following and following["eps"],
    )
    replaced = [node] * bool(following) + (list(clips) or [last])
    for old, new in [(old, rewriter.pick(results, index)) for index, old in enumerate(replaced)]:
        rewriter.replace(old, new)
