"""The options that change what the passes do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from encfuse.ops import checks

GROUPS = ("qkv", "attention_out", "mlp_up", "mlp_down")
# Beside FP8, an fp32 model's values are bf16, which has their range.
HALF_TYPES = {"fp8": torch.bfloat16, "fp16": torch.float16, "bf16": torch.bfloat16}
_CHOICES = {**dict.fromkeys(GROUPS, tuple(HALF_TYPES)), "residual": ("fp32",)}


@dataclass(frozen=True)
class Precision:
    """What type each group of products runs in."""

    half_types: Mapping[str | None, torch.dtype] = field(default_factory=dict)
    """For the fp32 products of each group. None stands for those outside the layers."""
    fp8_groups: frozenset[str] = frozenset()
    has_fp32_residual: bool = False

    @classmethod
    def parse(cls, option: Any) -> Self:
        if option is None:
            return cls()
        if isinstance(option, str):
            checks.one_of("precision", option, HALF_TYPES)
            names: dict[Any, str] = dict.fromkeys(GROUPS if option == "fp8" else (*GROUPS, None), option)
        elif isinstance(option, Mapping):
            for key, name in (names := dict(option)).items():
                if key not in _CHOICES:
                    raise ValueError(f"`precision` has no key {key!r}; its keys are {', '.join(_CHOICES)}")
                checks.one_of(f"precision[{key!r}]", name, _CHOICES[key])
        else:
            choices = ", ".join(map(repr, HALF_TYPES))
            raise TypeError(f"`precision` must be one of {choices}, or a dict of them, not {option!r}")
        return cls(
            {group: HALF_TYPES[name] for group, name in names.items() if group != "residual"},
            frozenset(group for group, name in names.items() if name == "fp8"),
            "residual" in names,
        )


@dataclass(frozen=True)
class Settings:
    precision: Precision = field(default_factory=Precision)
    packs_rows: bool = True
    """No option: the backend turns it off where only the references would run."""


DEFAULTS = Settings()
