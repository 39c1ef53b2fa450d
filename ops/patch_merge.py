from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from encfuse.ops import checks, rows
from encfuse.ops.kernel import Kernel
from encfuse.ops.layout import ceil_div, matrix, row_count
from encfuse.ops.op import Op, register


@dataclass
class PatchMerge(Op[Tensor]):
    """Join an image's tokens two by two, down and then across, as (batch, tokens, 4 * channels).

    `input` is (batch, height * width, channels) or (batch, height, width, channels). An odd edge is padded
    with zeros. If `eps` is given, the result is layer-normed, and may then be of another `dtype`.
    """

    input: Tensor
    height: int
    width: int
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    eps: float | None = None
    dtype: torch.dtype | None = None

    def _norm(self) -> rows.Norm | None:
        return rows.Norm.optional("norm_", self.norm_weight, self.norm_bias, self.eps, dtype=self.dtype)

    def _output_shape(self) -> tuple[int, int, int]:
        return (
            self.input.shape[0],
            ceil_div(self.height, 2) * ceil_div(self.width, 2),
            4 * self.input.shape[-1],
        )

    def check(self) -> None:
        checks.image_tokens("input", self.input, self.height, self.width)
        if norm := self._norm():
            norm.check("norm_", 4 * self.input.shape[-1], self.input, self.input.dtype)

    def check_kernel(self) -> None:
        checks.kernel_dtype("input", self.input.dtype)
        checks.kernel_dtype("dtype", self.dtype or self.input.dtype)
        checks.kernel_width("the width of `input`", self.input.shape[-1], rows.MAX_WIDTH // 4)
        checks.kernel_rows("input", row_count(self.input))

    def allocate(self) -> Tensor:
        return self.input.new_empty(self._output_shape(), dtype=self.dtype)

    def reference(self) -> Tensor:
        image = self.input.reshape(self.input.shape[0], self.height, self.width, self.input.shape[-1])
        image = F.pad(image, (0, 0, 0, self.width % 2, 0, self.height % 2))
        merged = torch.cat([image[:, y::2, x::2] for x in (0, 1) for y in (0, 1)], dim=-1).flatten(1, 2)
        norm = self._norm()
        return (norm.reference(merged) if norm else merged).contiguous()

    def kernels(self) -> set[Kernel]:
        batch, tokens, width = self._output_shape()
        return rows.merge_kernels(self.input.dtype, self._norm(), batch * tokens, width)

    def launch(self, outputs: Tensor) -> None:
        rows.merge_patches(matrix(self.input), self.height, self.width, self._norm(), outputs)


patch_merge = register(PatchMerge)
