"""The backend's options."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from encfuse.passes.settings import Precision, Settings

_NAMES = ("precision", "cuda_graphs", "graph_memory_mb")


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    cuda_graphs: bool = True
    graph_memory_mb: float = 2048

    def __post_init__(self) -> None:
        if not isinstance(self.cuda_graphs, bool):
            raise TypeError(f"`cuda_graphs` must be True or False, not {self.cuda_graphs!r}")
        if not isinstance(self.graph_memory_mb, int | float) or not self.graph_memory_mb >= 0:
            raise ValueError(f"`graph_memory_mb` must be a number, 0 or more, not {self.graph_memory_mb!r}")

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None) -> Self:
        for name in options or {}:
            if name not in _NAMES:
                raise ValueError(f"encfuse has no option {name!r}; its options are {', '.join(_NAMES)}")
        given = dict(options or {})
        return cls(Precision.parse(given.pop("precision", None)), **given)
