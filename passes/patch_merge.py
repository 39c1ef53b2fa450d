"""`layer_norm(cat([pad(x)[:, 0::2, 0::2], pad(x)[:, 1::2, 0::2], ...], dim=-1))` -> `patch_merge(x, ...)`."""

from torch.fx import Node

from encfuse.ops.layout import ceil_div
from encfuse.ops.patch_merge import PatchMerge
from encfuse.passes.nodes import axis, hint, is_tensor, read_once
from encfuse.passes.probe import PADDING, Probe, image_behind, ravel, sample, shape_of
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import match


def _quarter_of(piece: Node, quarter: int) -> tuple[Node, int, int] | None:
    """The image, its height and its width, if the piece is that quarter of its tokens."""
    shape = shape_of(piece)
    batch, y, x, channel = at = sample(shape)
    y, x = 2 * y + quarter % 2, 2 * x + quarter // 2
    for image, *sizes in image_behind(Probe.at(piece, *at)):
        height, width = map(hint, sizes)
        whole = (shape_of(image.node)[0], height, width, shape_of(image.node)[-1])
        expected = ravel([batch, y, x, channel], whole).where((y < height) & (x < width), PADDING)
        if shape == (whole[0], ceil_div(height, 2), ceil_div(width, 2), whole[3]) and image.is_at(expected):
            return image.node, int(sizes[0]), int(sizes[1])
    return None


def recognise_patch_merge(node: Node, rewriter: Rewriter) -> None:
    call = match(node, "cat")
    if not call or not isinstance(call.tensors, list | tuple) or len(call.tensors) != 4:
        return
    if not all(
        is_tensor(piece) and len(shape_of(piece)) == 4 and 0 not in shape_of(piece) for piece in call.tensors
    ):
        return
    sources = {_quarter_of(piece, quarter) for quarter, piece in enumerate(call.tensors)}
    if axis(call.dim, node) != -1 or len(sources) != 1 or not (source := sources.pop()):
        return
    image, height, width = source
    merged = rewriter.emit(PatchMerge, input=image, height=height, width=width)
    reader = next(iter(node.users), node)
    if read_once(node) and match(reader, "reshape", "flatten") and shape_of(reader) == shape_of(merged):
        rewriter.replace(reader, merged)
    else:
        rewriter.replace(node, rewriter.call("unflatten", merged, 1, shape_of(node)[1:3]))
