from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from encfuse.ops import bounds, checks, rows
from encfuse.ops.kernel import Kernel
from encfuse.ops.layer_norm import LayerNorm
from encfuse.ops.layout import matrix, row_count
from encfuse.ops.op import Op, register


@dataclass
class SandwichNorm(Op[list[Tensor]]):
    """All that lies between two branches, in one pass: `total = rms_norm(clip(input)) + residual`.

    If `next_eps` is given, returns `total` and then `rms_norm(total)`; otherwise `total` alone. The last of
    these is returned once for each of up to three pairs in `output_bounds`, clipped to that pair.
    """

    input: Tensor
    input_bounds: Sequence[Tensor | None]
    output_bounds: Sequence[Tensor | None]
    weight: Tensor | None = None
    eps: float = 1e-6
    residual: Tensor | None = None
    next_weight: Tensor | None = None
    next_eps: float | None = None
    live_rows: Tensor | None = None

    def _first(self, input: Tensor) -> LayerNorm:
        return LayerNorm(
            input, self.weight, None, self.eps, self.residual, centred=False, live_rows=self.live_rows
        )

    def _next_norm(self) -> rows.Norm | None:
        return rows.Norm.optional("next_", self.next_weight, None, self.next_eps, centred=False)

    def check(self) -> None:
        self._first(self.input).check()
        checks.operand("weight", self.weight, self.input.shape[-1:], self.input)
        if norm := self._next_norm():
            norm.check("next_", self.input.shape[-1], self.input)
        bounds.check("input_bounds", self.input_bounds, (0, 1), self.input)
        bounds.check("output_bounds", self.output_bounds, range(rows.MAX_COPIES + 1), self.input)

    def check_kernel(self) -> None:
        self._first(self.input).check_kernel()

    def allocate(self) -> list[Tensor]:
        count = len(bounds.pairs(self.output_bounds, 1)) + (self.next_eps is not None)
        return [self.input.new_empty(self.input.shape) for _ in range(count)]

    def reference(self) -> list[Tensor]:
        total = self._first(bounds.clip(self.input, *bounds.pairs(self.input_bounds, 1)[0])).reference()
        norm = self._next_norm()
        last = norm.reference(total) if norm else total
        copies = [bounds.clip(last, *pair).clone() for pair in bounds.pairs(self.output_bounds, 1)]
        return [total, *copies] if norm else copies

    def kernels(self) -> set[Kernel]:
        return rows.sandwich_kernels(
            self.input.dtype, None, row_count(self.input), self.input.shape[-1], self.live_rows
        )

    def launch(self, outputs: list[Tensor]) -> None:
        norm, next_norm = rows.Norm(self.weight, None, self.eps, centred=False), self._next_norm()
        total, copies = (outputs[0], outputs[1:]) if next_norm else (None, outputs)
        rows.sandwich(
            matrix(self.input),
            norm,
            self.residual,
            total,
            next_norm,
            copies,
            self.live_rows,
            input_bounds=bounds.addresses(*bounds.pairs(self.input_bounds, 1))[0],
            copy_bounds=bounds.addresses(*bounds.pairs(self.output_bounds)),
        )


sandwich_norm = register(SandwichNorm)
