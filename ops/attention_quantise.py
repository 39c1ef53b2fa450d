import dataclasses

import torch
from torch import Tensor

from encfuse.ops import fp8
from encfuse.ops.attention import Attending, heads_adjacent
from encfuse.ops.op import register


class AttentionQuantise(Attending[tuple[Tensor, Tensor]]):
    """`attention` in FP8: E4M3 values, and fp32 scales (batch, heads, length, 1).

    With their heads joined, `linear` takes them as `input` and `scales`.
    """

    def check_kernel(self) -> None:
        super().check_kernel()
        fp8.check_narrow("query", self.query)
        fp8.check_head_size(self.query.shape[3])

    def result_dtype(self) -> torch.dtype:
        return fp8.DTYPE

    def allocate(self) -> tuple[Tensor, Tensor]:
        return self._allocate(self.query.shape[3], fp8.DTYPE), self._allocate(1, torch.float32)

    def unrounded(self) -> Tensor:
        wide = torch.promote_types(self.query.dtype, torch.float32)  # the kernel rounds only once
        names = ("query", "key", "value", "bias", "lower", "upper")
        operands = {name: x.to(wide) for name in names if (x := getattr(self, name)) is not None}
        return dataclasses.replace(self, **operands)._attended()

    def reference(self) -> tuple[Tensor, Tensor]:
        values, scales = fp8.quantise_rows(self.unrounded())
        return heads_adjacent(values), heads_adjacent(scales)

    def launch(self, outputs: tuple[Tensor, Tensor]) -> None:
        self.launch_into(*outputs)


attention_quantise = register(AttentionQuantise)
