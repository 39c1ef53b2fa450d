from collections.abc import Sequence

from torch import Tensor

from encfuse.ops import fp8
from encfuse.ops.attention_quantise import AttentionQuantise
from encfuse.ops.op import register
from encfuse.ops.self_attention import SelfAttending, heads_joined


class SelfAttentionQuantise(SelfAttending[tuple[Tensor, Tensor]]):
    """`self_attention` in FP8: E4M3 values and fp32 scales (batch, length, heads), which `linear` takes."""

    def _attention(self, projected: Sequence[Tensor]) -> AttentionQuantise:
        return AttentionQuantise(*self._attention_arguments(projected))

    def allocate(self) -> tuple[Tensor, Tensor]:
        return fp8.allocate(self.input, (*self.input.shape[:2], self._projections().channels()), self.heads)

    def unrounded(self) -> Tensor:
        return heads_joined(self._attention(self._projections().reference()).unrounded())

    def reference(self) -> tuple[Tensor, Tensor]:
        values, scales = self._attention(self._projections().reference()).reference()
        return heads_joined(values), heads_joined(scales)

    def launch(self, outputs: tuple[Tensor, Tensor]) -> None:
        self._launch(*outputs)


self_attention_quantise = register(SelfAttentionQuantise)
