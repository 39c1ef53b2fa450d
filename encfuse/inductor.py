"""Hand a rewritten graph to Inductor, which compiles what lies between our ops."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.exc import OperatorIssue
from torch.fx import GraphModule

_SETTINGS = {
    "triton.cudagraphs": False,  # they overwrite earlier outputs
    "freezing": False,  # it ignores later changes to the weights
    "size_asserts": False,  # `Weights` checks the same in one call
    "alignment_asserts": False,
}


@functools.cache
def _source_digest() -> str:
    """Inductor's caches hold the layouts that our ops promised, so a change to the ops must miss them."""
    sources = sorted((Path(__file__).parent / "ops").glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def compile_glue(module: GraphModule, example_inputs: Sequence[Any], mode: str | None) -> Any:
    config: Any = torch.compiler.config
    # On meeting a new custom op, Inductor prints its operands and all that they came from, for a log line
    # that is off. After a chain of custom ops with residuals, that takes exponential time.
    briefly = mock.patch.object(OperatorIssue, "operator_str", staticmethod(lambda target, *_: str(target)))
    with config.patch(cache_key_tag=config.cache_key_tag + _source_digest()), briefly:
        patches = {**list_mode_options(mode or "default"), **_SETTINGS}
        return compile_fx(module, list(example_inputs), config_patches=patches)
