"""Q, K and V, for the ops that make their own."""

import abc
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from encfuse.ops import checks, driver
from encfuse.ops.kernel import Kernel
from encfuse.ops.op import Op
from encfuse.ops.parallel_linear import ParallelLinear


@dataclass
class Projections:
    """Of three weights, or of one that holds all three."""

    input: Tensor
    weights: Sequence[Tensor]
    biases: Sequence[Tensor | None]
    scales: Tensor | None = None

    def _product(self) -> ParallelLinear:
        return ParallelLinear(self.input, self.weights, self.biases, self.scales)

    def channels(self) -> int:
        return int(self.weights[0].shape[0] * len(self.weights) // 3)

    def check(self) -> None:
        checks.length("weights", self.weights, (1, 3))
        self._product().check()
        if len(self.weights) == 1 and len(self.weights[0]) % 3:
            raise ValueError(f"`weights[0]` holds Q, K and V, so it cannot have {len(self.weights[0])} rows")

    def check_kernel(self) -> None:
        self._product().check_kernel()

    def _parts(self, tensors: Sequence[Tensor], dim: int) -> Sequence[Tensor]:
        return tensors if len(tensors) == 3 else tensors[0].split([self.channels()] * 3, dim)

    def split(self) -> "Projections":
        """With three weights."""
        biases = self.biases if len(self.biases) == 3 else [None] * 3
        if len(self.biases) == 1 and self.biases[0] is not None:
            biases = self._parts([self.biases[0]], 0)
        return dataclasses.replace(self, weights=self._parts(self.weights, 0), biases=biases)

    def _shape(self, channels: int) -> tuple[int, ...]:
        return (*self.input.shape[:-1], channels)

    def allocate_one(self) -> Tensor:
        return self.weights[0].new_empty(self._shape(self.channels()))

    def stand_ins(self) -> list[Tensor]:
        """With the results' shape, dtype and device, and no memory."""
        return [self.weights[0].new_empty(()).expand(self._shape(self.channels()))] * 3

    def reference(self) -> Sequence[Tensor]:
        return self._parts(self._product().reference(), -1)

    def flops(self) -> int:
        return self._product().flops()

    def kernels(self) -> set[Kernel]:
        return self._product().kernels()

    def launch(self) -> Sequence[Tensor]:
        results = [driver.scratch(weight, self._shape(len(weight))) for weight in self.weights]
        self._product().launch(results)
        return self._parts(results, -1)


class Projecting[R, A: Op[Any]](Op[R]):
    """An attention that makes its own Q, K and V: in its own kernel, or else in a launch before it."""

    @abc.abstractmethod
    def _projections(self) -> Projections: ...

    @abc.abstractmethod
    def _attention(self, projected: Sequence[Tensor]) -> A: ...

    @abc.abstractmethod
    def _pairs(self) -> int:
        """Of a query and a key."""

    def _described_attention(self) -> A:
        return self._attention(self._projections().stand_ins())

    def check_kernel(self) -> None:
        self._projections().check_kernel()
        self._described_attention().check_kernel()

    def flops(self) -> int:
        return self._projections().flops() + 4 * self._pairs() * self._projections().channels()

    def _separate_kernels(self) -> set[Kernel]:
        return self._projections().kernels() | self._described_attention().kernels()
