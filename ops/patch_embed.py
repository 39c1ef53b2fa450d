import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from encfuse.ops import checks, driver, graph_inputs, product, rows, tiles
from encfuse.ops.kernel import Divisor, Int, Kernel, Long, Pointer, divisor, instance, parameters
from encfuse.ops.layout import ceil_div, dense, has_aligned_strides, round_up
from encfuse.ops.op import Op, register
from encfuse.ops.operand import Operand

_BLOCK_THREADS = 256
_Params = parameters(
    pixels=Pointer,
    patches=Pointer,
    bias=Pointer,
    class_token=Pointer,
    positions=Pointer,
    addends=Pointer,
    strides=Long * 4,
    rows=Int,
    tokens=Divisor,
    patches_across=Divisor,
    image_height=Int,
    image_width=Int,
    width=Int,
    aligned=Int,
)


@functools.cache
def _specialise(pixel_dtype: torch.dtype, dtype: torch.dtype, patch_shape: tuple[int, ...]) -> Kernel:
    return Kernel("patch_embed.cuh", instance("GatherPatches", pixel_dtype, dtype, *patch_shape), _Params)


@dataclass
class PatchEmbed(Op[Tensor]):
    """Embed an image's patches as (batch, tokens, width), by a convolution whose stride is its size.

    `pixels` are cast to the weight's dtype. `class_token` (width) goes before the patches, and `positions`
    (tokens, width) are added. If `eps` is given, the result is layer-normed. Patches that reach past the
    image's edge are dropped, or with `pad` completed with zeros.
    """

    pixels: Tensor
    weight: Tensor
    bias: Tensor | None = None
    class_token: Tensor | None = None
    positions: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float | None = None
    pad: bool = False

    def _patches(self, images: Tensor, dim: int) -> int:
        size, patch = images.shape[dim], self.weight.shape[dim]
        return (size + (patch - 1 if self.pad else 0)) // patch

    def _output_shape(self) -> tuple[int, int, int]:
        patches = self._patches(self.pixels, 2) * self._patches(self.pixels, 3)
        return self.pixels.shape[0], patches + int(self.class_token is not None), self.weight.shape[0]

    def _norm(self) -> rows.Norm | None:
        return rows.Norm.optional("norm_", self.norm_weight, self.norm_bias, self.eps)

    def check(self) -> None:
        checks.floating("pixels", self.pixels)
        checks.floating("weight", self.weight)
        checks.dimensions("pixels", self.pixels, "batch", "channels", "height", "width")
        checks.dimensions("weight", self.weight, "width", "channels", "patch height", "patch width")
        checks.on_device("weight", self.weight, self.pixels)
        patch = tuple(self.weight.shape[1:])
        if (
            0 in patch
            or self.pixels.shape[1] != patch[0]
            or 0 in (self._patches(self.pixels, 2), self._patches(self.pixels, 3))
        ):
            raise ValueError(f"`pixels` of shape {tuple(self.pixels.shape)} hold no patch of shape {patch}")
        _, tokens, width = self._output_shape()
        checks.operand("bias", self.bias, (width,), self.weight)
        checks.operand("class_token", self.class_token, (width,), self.weight)
        checks.operand("positions", self.positions, (tokens, width), self.weight)
        if norm := self._norm():
            norm.check("norm_", width, self.weight)

    def check_kernel(self) -> None:
        checks.kernel_dtype("weight", self.weight.dtype)
        checks.kernel_dtype("pixels", self.pixels.dtype)
        checks.kernel_width("the number of filters in `weight`", self.weight.shape[0], rows.MAX_WIDTH)
        checks.kernel_width("the size of a filter in `weight`", self._depth())
        checks.kernel_rows("pixels", math.prod(self._output_shape()[:2]))

    def allocate(self) -> Tensor:
        return self.weight.new_empty(self._output_shape())

    def reference(self) -> Tensor:
        pixels = self.pixels.to(self.weight.dtype)
        if self.pad:
            pixels = F.pad(
                pixels,
                (0, -pixels.shape[3] % self.weight.shape[3], 0, -pixels.shape[2] % self.weight.shape[2]),
            )
        tokens = F.conv2d(pixels, self.weight, self.bias, self.weight.shape[2:]).flatten(2).transpose(1, 2)
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(tokens.shape[0], 1, -1), tokens], dim=1)
        if self.positions is not None:
            tokens = tokens + self.positions
        norm = self._norm()
        return (norm.reference(tokens) if norm else tokens).contiguous()

    def flops(self) -> int:
        batch, tokens, _ = self._output_shape()
        return 2 * batch * (tokens - int(self.class_token is not None)) * self.weight.numel()

    def _patch_shape(self) -> tuple[int, ...]:
        return tuple(map(int, self.weight.shape[1:]))

    def _depth(self) -> int:
        return round_up(math.prod(self._patch_shape()), 8)

    def _has_addends(self) -> bool:
        return self.class_token is not None or self.positions is not None

    def _product(self) -> product.Product:
        batch, tokens, width = self._output_shape()
        # Convolutions have their own TF32 switch, which Dynamo does not guard. Exact suits either setting.
        shape = tiles.Shape(Operand.exact(self.weight.dtype), batch * tokens, int(width), self._depth())
        return product.Product(
            self.weight.dtype,
            self.weight.device,
            shape,
            "none",
            "add" if self._has_addends() else "nothing",
            self._norm(),
        )

    def _gather_kernel(self, images: Tensor) -> Kernel:
        return _specialise(images.dtype, self.weight.dtype, self._patch_shape())

    def kernels(self) -> set[Kernel]:
        return self._product().kernels() | {
            self._gather_kernel(self.pixels),
            self._gather_kernel(self.weight),
        }

    def _gather(self, images: Tensor, tokens: int, addends: Tensor | None = None) -> Tensor:
        patches = driver.scratch(self.weight, (images.shape[0] * tokens, self._depth()))
        terms = [None if addends is None else dense(x) for x in (self.bias, self.class_token, self.positions)]
        params = _Params(
            *map(driver.address, (images, patches, *terms, addends)),
            strides=images.stride(),
            rows=len(patches),
            tokens=divisor(tokens),
            patches_across=divisor(self._patches(images, 3)),
            image_height=images.shape[2],
            image_width=images.shape[3],
            width=self.weight.shape[0],
            aligned=has_aligned_strides(images) and images.shape[3] % self.weight.shape[3] == 0,
        )
        vectors = max(patches.numel(), 0 if addends is None else addends.numel()) // 8
        driver.launch(self._gather_kernel(images), params, images.device, ceil_div(vectors, _BLOCK_THREADS))
        graph_inputs.note_reader(params, "pixels")
        return patches

    def launch(self, outputs: Tensor) -> None:
        # Filters whose rows are not whole vectors (patch 14) are padded like patches: each is a tiny image.
        is_padded = self._depth() != math.prod(self._patch_shape())
        weight = self._gather(self.weight, 1) if is_padded else self.weight.flatten(1)
        addends = driver.scratch(outputs, outputs.shape) if self._has_addends() else None
        patches = self._gather(self.pixels, outputs.shape[1], addends)
        bias = self.bias if addends is None else None
        # Each row is normalised by the threads that hold it, so the norm can work in place.
        self._product().launch(
            [patches], [weight], [bias], [outputs], addends, None if self.eps is None else outputs
        )


patch_embed = register(PatchEmbed)
