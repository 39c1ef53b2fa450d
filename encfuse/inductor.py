"""Hand a rewritten graph to Inductor, which compiles what lies between our ops."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._inductor import ir, list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch._inductor.dependencies import extract_input_node_reduction_ranges
from torch._inductor.exc import OperatorIssue
from torch._inductor.inductor_prims import force_stride_order
from torch.fx import Graph, GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols

from encfuse import analysis
from encfuse.ops.op import OPS
from encfuse.passes.nodes import FROZEN, is_tensor, value

_SETTINGS = {
    "triton.cudagraphs": False,  # they overwrite earlier outputs
    "freezing": False,  # it ignores later changes to the weights
    "size_asserts": False,  # `Weights` checks the same in one call
    "alignment_asserts": False,
}
# These would undo `realise_shared_glue`, and find nothing else to improve in a chain of our ops.
_KEEP_ORDER = {"reorder_for_locality": False, "reorder_for_peak_memory": False}


@functools.cache
def _source_digest() -> str:
    """Inductor's caches hold the layouts that our ops promised, so a change to the ops must miss them."""
    sources = sorted((Path(__file__).parent / "ops").glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def realise_shared_glue(graph: Graph) -> None:
    """Inductor computes a value at its first use. For a mask of all layers, that is inside the first."""
    for node in analysis.leftovers(graph):
        readers = [reader for reader in node.users if reader.target in OPS]
        if len(readers) < 2 or FROZEN in node.meta or not is_tensor(node) or free_symbols(value(node)):
            continue
        with graph.inserting_after(node):
            realised = graph.call_function(force_stride_order, (node, tuple(map(int, value(node).stride()))))
        realised.meta["example_value"] = value(node)
        for reader in readers:
            reader.replace_input_with(node, realised)


def _split_to_reuse(operand: Any) -> tuple[Any, Any]:
    """Inductor splits a long reduction as an earlier one was, and torch 2.16 fails if that makes one piece.

    Gemma's pooling of a single large image does so.
    """
    pieces, lengths = extract_input_node_reduction_ranges(operand)
    return (None, None) if pieces is not None and all(x == 1 for x in pieces) else (pieces, lengths)


def compile_glue(module: GraphModule, example_inputs: Sequence[Any], mode: str | None, cache_tag: str) -> Any:
    config: Any = torch.compiler.config
    # On meeting a new custom op, Inductor prints its operands and all that they came from, for a log line
    # that is off. After a chain of custom ops with residuals, that takes exponential time.
    briefly = mock.patch.object(OperatorIssue, "operator_str", staticmethod(lambda target, *_: str(target)))
    # Without this, on torch 2.11, other threads' compiled functions raise while Inductor traces with FX.
    others_keep_running = torch._dynamo.config.patch(force_compile_during_fx_trace=True)
    splitting = mock.patch.object(ir, "extract_input_node_reduction_ranges", _split_to_reuse)
    tagged = config.patch(cache_key_tag=config.cache_key_tag + cache_tag + _source_digest())

    with others_keep_running, tagged, briefly, splitting:
        patches = {**list_mode_options(mode or "default"), **_SETTINGS}
        patches |= _KEEP_ORDER if analysis.op_calls(module.graph) else {}
        return compile_fx(module, list(example_inputs), config_patches=patches)
