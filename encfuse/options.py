"""The backend's options."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from encfuse.passes.settings import Precision, Settings


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    cuda_graphs: bool = True
    graph_memory_mb: float = 2048

    def __post_init__(self) -> None:
        for name in ("cuda_graphs", "pack_rows"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"`{name}` must be True or False, not {getattr(self, name)!r}")
        if not isinstance(self.graph_memory_mb, int | float) or not self.graph_memory_mb >= 0:
            raise ValueError(f"`graph_memory_mb` must be a number, 0 or more, not {self.graph_memory_mb!r}")

    @classmethod
    def parse(cls, options: Mapping[str, Any] | None) -> "Options":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options or {}:
            if name not in known:
                raise ValueError(f"encfuse has no option {name!r}; its options are {', '.join(known)}")
        given = dict(options or {})
        return cls(Precision.parse(given.pop("precision", None)), **given)
