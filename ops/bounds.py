"""Clipping bounds, which ops take as a flat list of scalar tensors: lower, upper, lower, upper..."""

from collections.abc import Collection, Sequence

from torch import Tensor

from encfuse.ops import checks, driver

type Pair = tuple[Tensor | None, Tensor | None]
NONE: Pair = (None, None)


def check(name: str, bounds: Sequence[Tensor | None], pair_counts: Collection[int], like: Tensor) -> None:
    checks.length(name, bounds, [2 * count for count in pair_counts])
    for index, bound in enumerate(bounds):
        checks.operand(f"{name}[{index}]", bound, (), like)


def pairs(bounds: Sequence[Tensor | None], at_least: int = 0) -> list[Pair]:
    return list(zip(bounds[::2], bounds[1::2], strict=True)) or [NONE] * at_least


def addresses(*bounds: Pair) -> tuple[tuple[int | None, int | None], ...]:
    return tuple((driver.address(lower), driver.address(upper)) for lower, upper in bounds)


def clip(tensor: Tensor, lower: Tensor | None, upper: Tensor | None) -> Tensor:
    return tensor if lower is None and upper is None else tensor.clamp(lower, upper)
