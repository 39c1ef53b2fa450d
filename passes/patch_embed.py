"""`cat([class_token, conv2d(pad(pixels)).flatten(2).transpose(1, 2)]) + positions` -> `patch_embed(...)`."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from encfuse.ops.checks import FLOAT_TYPES
from encfuse.ops.layout import round_up
from encfuse.ops.patch_embed import PatchEmbed
from encfuse.passes.nodes import axis, is_tensor, read_once, same_sizes, value
from encfuse.passes.rewriter import Decline, Rewriter
from encfuse.passes.spellings import before_swap, either_order, match, match_op, match_zero_pad


def _pair(setting: Any) -> tuple[Any, ...]:
    sizes = tuple(setting) if isinstance(setting, list | tuple) else (setting,)
    return sizes * 2 if len(sizes) == 1 else sizes


def _before_padding(padded: Node, patch: tuple[int, ...]) -> Node:
    """Look behind zeros that only complete the last patches."""
    pixels = padded
    while call := match_zero_pad(pixels):
        if (
            len(call.pad) > 4
            or not all(isinstance(x, int) and x >= 0 for x in call.pad)
            or any(call.pad[::2])
        ):
            break
        pixels = call.input
    completed = [round_up(size, step) for size, step in zip(value(pixels).shape[-2:], patch, strict=True)]
    return pixels if same_sizes(completed, value(padded).shape[-2:]) else padded


def recognise_patch_embed(node: Node, rewriter: Rewriter) -> None:
    if not (call := match(node, "conv2d")):
        return
    tiles_exactly = (
        _pair(value(call.stride)) == tuple(value(call.weight).shape[2:])
        and _pair(value(call.padding)) in ((0, 0), ("valid", "valid"))
        and _pair(value(call.dilation)) == (1, 1)
        and value(call.groups) == 1
    )
    if not tiles_exactly:
        raise Decline("it does not cut the image into patches")
    # Only tokens gain: a convolution whose result stays an image would have to be transposed back.
    rearranged = next(iter(node.users), None)
    tokens = (
        rearranged if match(rearranged, "permute") else next(iter(getattr(rearranged, "users", ())), None)
    )
    if not (rearranged and tokens and read_once(node) and (tokens is rearranged or read_once(rearranged))):
        return
    if not _is_tokens_of(tokens, node):
        return
    pixels = _before_padding(call.input, _pair(value(call.stride)))
    pad = pixels is not call.input
    cast = match(pixels, "to")
    if cast and value(cast.input).dtype in FLOAT_TYPES and value(cast.input).device == value(pixels).device:
        pixels = cast.input
    if value(call.input).dtype != value(call.weight).dtype:
        raise Decline("its pixels and its weight differ in dtype")
    embedded = rewriter.emit(PatchEmbed, pixels=pixels, weight=call.weight, bias=call.bias, pad=pad)
    if value(tokens).dim() == 4:
        embedded = rewriter.call("unflatten", embedded, 1, tuple(map(int, value(tokens).shape[1:3])))
    rewriter.replace(tokens, embedded)


def _is_tokens_of(tokens: Node, image: Node) -> bool:
    """Whether `tokens` is a view of the image with its channels last."""
    views = ("flatten", "reshape", "transpose", "permute")
    call = match(tokens, *views)
    if not call or not (call.input is image or match(call.input, "flatten", "reshape")):
        return False
    batch, channels, height, width = value(image).shape
    if call.input is image:
        return call.name == "permute" and tuple(call.dims) == (0, 2, 3, 1)
    swaps = (call.name == "permute" and tuple(call.dims) == (0, 2, 1)) or bool(before_swap(tokens, -1, -2))
    return swaps and same_sizes(value(call.input).shape, (batch, channels, height * width))


def _sole_embedding(node: Any, *without: str) -> dict[str, Any] | None:
    """The arguments of a `patch_embed` that has one reader and has not yet taken on the named ones."""
    while (layout := match(node, "restride")) and read_once(node):
        node = layout.input
    embedding = match_op(node, PatchEmbed)
    return embedding if embedding and read_once(node) and all(embedding[x] is None for x in without) else None


def fuse_class_token(node: Node, rewriter: Rewriter) -> None:
    call = match(node, "cat")
    if not call or not isinstance(call.tensors, list | tuple) or len(call.tensors) != 2:
        return
    token = match(call.tensors[0], "expand")
    source = token.input if token else call.tensors[0]
    embedding = _sole_embedding(call.tensors[1], "class_token", "positions", "eps")
    if (
        embedding
        and axis(call.dim, node) == -2
        and same_sizes([value(source).numel()], value(node).shape[2:])
    ):
        if (
            not same_sizes(value(source).shape[-1:], value(node).shape[2:])
            or value(call.tensors[0]).shape[1] != 1
        ):
            return
        class_token = source if value(source).dim() == 1 else rewriter.call(torch.flatten, source)
        rewriter.replace(node, rewriter.emit(PatchEmbed, **embedding | {"class_token": class_token}))


def fuse_positions(node: Node, rewriter: Rewriter) -> None:
    if not (call := match(node, "add")):
        return
    for tokens, positions in either_order(call):
        embedding = _sole_embedding(tokens, "positions", "eps")
        if not embedding or not is_tensor(positions) or positions is tokens:
            continue
        if value(positions).dim() == 3 and statically_known_true(value(positions).shape[0] == 1):
            positions = rewriter.call("squeeze", positions, 0)
        rewriter.replace(node, rewriter.emit(PatchEmbed, **embedding | {"positions": positions}))
        return
