"""`cat([pad(x)[:, 0::2, 0::2], pad(x)[:, 1::2, 0::2], ...], -1)`, or a reshape as good -> `patch_merge`."""

from torch.fx import Node

from encfuse.ops.layout import ceil_div
from encfuse.ops.patch_merge import PatchMerge
from encfuse.passes.nodes import axis, hint, read_once
from encfuse.passes.probe import PADDING, Probe, image_behind, ravel, sample, shape_of
from encfuse.passes.rewriter import Rewriter
from encfuse.passes.spellings import match


def _pieces(node: Node) -> list[Node]:
    """What may be the four quarters of an image's tokens, one by one or already side by side."""
    if (call := match(node, "cat")) and isinstance(call.tensors, list | tuple):
        return list(call.tensors) if len(call.tensors) == 4 and axis(call.dim, node) == -1 else []
    call = match(node, "reshape", "flatten")
    return [node] if call and match(call.input, "permute") and shape_of(call.input)[3:-1] == (2, 2) else []


def _image_of(piece: Node, first_quarter: int, quarters: int) -> tuple[Node, int, int] | None:
    """The image, its height and its width, if the piece holds these quarters of its tokens."""
    if len(shape := shape_of(piece)) != 4 or 0 in shape or shape[3] % quarters:
        return None
    batch, y, x, column = at = sample(shape)
    channels = shape[3] // quarters
    quarter, channel = first_quarter + column // channels, column % channels
    y, x = 2 * y + quarter % 2, 2 * x + quarter // 2
    for image, *sizes in image_behind(Probe.at(piece, *at)):
        height, width = map(hint, sizes)
        whole = (shape_of(image.node)[0], height, width, shape_of(image.node)[-1])
        expected = ravel([batch, y, x, channel], whole).where((y < height) & (x < width), PADDING)
        if shape == (whole[0], ceil_div(height, 2), ceil_div(width, 2), quarters * whole[3]) and image.is_at(
            expected
        ):
            return image.node, int(sizes[0]), int(sizes[1])
    return None


def recognise_patch_merge(node: Node, rewriter: Rewriter) -> None:
    pieces = _pieces(node)
    sources = {_image_of(piece, quarter, 4 // len(pieces)) for quarter, piece in enumerate(pieces)}
    if len(sources) != 1 or not (source := sources.pop()):
        return
    image, height, width = source
    merged = rewriter.emit(PatchMerge, input=image, height=height, width=width)
    reader = next(iter(node.users), node)
    if read_once(node) and match(reader, "reshape", "flatten") and shape_of(reader) == shape_of(merged):
        rewriter.replace(reader, merged)
    else:
        rewriter.replace(node, rewriter.call("unflatten", merged, 1, shape_of(node)[1:3]))
