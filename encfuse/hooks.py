"""Forward hooks, which Dynamo traces once and by default never looks for again."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from encfuse.towers import is_backbone

_CAPTURING = "transformers.utils.output_capturing"
_OUTPUT_FLAGS = ("output_hidden_states", "output_attentions")


def _captures(function: Any) -> bool:
    """Whether this is transformers' machinery for hidden states, which idles unless a call asks for them."""
    return bool(getattr(function, "__globals__", {}).get("__name__") == _CAPTURING)


def install_for_outputs(tower: nn.Module, _args: Any, kwargs: Mapping[str, Any]) -> None:
    """transformers would do it in the first call, under a lock. That splits the graph, and wastes it."""
    config = getattr(tower, "config", None)
    if is_backbone(tower) or any(kwargs.get(flag, getattr(config, flag, False)) for flag in _OUTPUT_FLAGS):
        for module in tower.modules():
            if _captures(inspect.unwrap(type(module).forward, stop=_captures)):
                sys.modules[_CAPTURING].maybe_install_capturing_hooks(module)


def any_since(tower: nn.Module, first_id: int) -> bool:
    """PyTorch numbers hooks in the order of their registration."""
    tables = (table for part in tower.modules() for table in (part._forward_pre_hooks, part._forward_hooks))
    return any(key >= first_id and not _captures(hook) for table in tables for key, hook in table.items())
