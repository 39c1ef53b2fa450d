"""Put a checkpoint's kernels, for any batch and length, into the cache. Needs no GPU and reads no weights."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from encfuse import analysis
from encfuse.accelerated import policy_for
from encfuse.commands.checkpoints import inputs_for, load_towers
from encfuse.ops import build, cache, copies
from encfuse.ops.kernel import Kernel
from encfuse.ops.patch_embed import PatchEmbed
from encfuse.options import Options
from encfuse.passes import fp8
from encfuse.report import rewritten_graphs


def _calls(tower: Any, batch: int) -> Iterator[dict[str, Any]]:
    """A batch above 1 is symbolic, and then needs every kernel that a batch could."""
    inputs = inputs_for(tower, batch)
    yield inputs
    yield inputs | {"output_hidden_states": True}
    if "attention_mask" in inputs:
        yield {"input_ids": inputs["input_ids"]}


def kernels_of(tower: Any, options: Options) -> set[Kernel]:
    batches = (2, fp8.FEWEST_ROWS) if options.precision.fp8_groups else (2,)  # FP8 has graphs of its own
    inputs = [call for batch in batches for call in _calls(tower, batch)]
    settings: Any = torch.fx.experimental._config
    with settings.patch(meta_nonzero_assume_all_nonzero=True):  # for towers that drop their padding
        graphs = [x for call in inputs for x in rewritten_graphs(tower, (), call, policy_for(tower), options)]
    calls = [op for graph in graphs for op in analysis.op_calls(graph)]
    # Image processors give fp32 pixels, and some models take them as they are.
    calls += [dataclasses.replace(op, pixels=op.pixels.float()) for op in calls if isinstance(op, PatchEmbed)]
    return {kernel for op in calls for kernel in op.kernels()}


def run(model: str, dtype: str | None, precision: str | None) -> None:
    options = Options.parse({"precision": precision})
    kernels = {copies.KERNEL}
    for path, tower in load_towers(model, dtype, with_weights=False).items():
        print(f"Tracing {path}, {next(tower.parameters()).dtype}", flush=True)
        kernels |= kernels_of(tower, options)
    build.build(kernels)
    print(f"{len(kernels)} kernels are in {cache.writable_folder()}")
