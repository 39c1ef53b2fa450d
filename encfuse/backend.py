"""The `torch.compile` backend."""

import dataclasses
import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from encfuse import analysis, head_start, index_checks, inductor, passes
from encfuse.ops import build, copies, driver, fp8
from encfuse.ops.kernel import Kernel
from encfuse.ops.op import OPS
from encfuse.options import Options
from encfuse.passes.freeze import NEEDS_GRADIENTS
from encfuse.passes.nodes import LEFT_BECAUSE, tensors_in, value
from encfuse.passes.spellings import spelling_name
from encfuse.replay import Replay
from encfuse.weights import Weights

_log = logging.getLogger("encfuse")

_FEWEST_NODES_REPLAYED = 10  # Inductor makes a kernel or two of fewer, which launch quicker than a replay


def _module_for(graph: Graph, traced: GraphModule) -> GraphModule:
    """With Dynamo's notes, but not its record of the real inputs, which would keep them alive."""
    module = GraphModule(traced, graph)
    module.meta.update(traced.meta)
    vars(module).update({name: note for name, note in vars(traced).items() if name not in vars(module)})
    for old, new in zip(*(x.find_nodes(op="placeholder") for x in (traced.graph, graph)), strict=True):
        new.meta.pop("grapharg", None)
        new._dynamo_source = getattr(old, "_dynamo_source", None)
    return module


def _for_device(graph: Graph, options: Options) -> Options:
    """The references of FP8 and of packed rows save no work. On the CPU, FP8's serve to check accuracy."""
    gpus = {x.device for x in tensors_in(value(graph.find_nodes(op="placeholder"))) if x.is_cuda}
    if not all(map(driver.has_kernels, gpus)):
        precision = dataclasses.replace(options.precision, fp8_groups=frozenset())
        return dataclasses.replace(options, precision=precision, packs_rows=False)
    return dataclasses.replace(options, packs_rows=bool(gpus))


def _warn_of_gradients(graph: Graph) -> None:
    if any(
        node.meta.get(LEFT_BECAUSE) == NEEDS_GRADIENTS and spelling_name(node) == "linear"
        for node in graph.nodes
    ):
        warnings.warn(
            "encfuse leaves layers that need gradients to Inductor. For inference, call the model under "
            "torch.no_grad().",
            stacklevel=1,
        )


def _bind_ops(graph: Graph) -> set[Kernel]:
    """Point ops on devices without kernels at their references, and return the kernels that the rest need."""
    kernels: set[Kernel] = set()
    for node, call in zip([x for x in graph.nodes if x.target in OPS], analysis.op_calls(graph), strict=True):
        if driver.has_kernels(next(call.tensors()).device):
            kernels |= call.kernels()
        elif not _touches_fp8(node):  # Inductor's C++ gets the scales of a ragged last block wrong
            node.target = _reference(node.target)
    return kernels


def _touches_fp8(node: Node) -> bool:
    return any(x.dtype == fp8.DTYPE for x in tensors_in(value([node, *node.all_input_nodes])))


@functools.cache
def _reference(overload: Any) -> Callable[..., Any]:
    def reference(*args: Any, **kwargs: Any) -> Any:
        return OPS[overload].run_reference(*args, **kwargs)

    reference.__name__ = f"{OPS[overload].name}_reference"
    return reference


def _can_replay(graph: Graph, options: Options) -> bool:
    outputs = tensors_in(value(graph.output_node().args))
    if not options.cuda_graphs or not outputs or not driver.has_kernels(outputs[0].device):
        return False
    if not analysis.op_calls(graph) and len(analysis.leftovers(graph)) < _FEWEST_NODES_REPLAYED:
        return False
    obstacle = analysis.replay_obstacle(graph)
    if (allocator := torch.cuda.get_allocator_backend()) != "native":
        obstacle = f"PyTorch's allocator is {allocator}, whose memory a graph cannot keep"
    if obstacle:
        _log.info("launching a graph directly: %s", obstacle)
    return obstacle is None


def _keep_graphs_in_order() -> None:
    """Dynamo moves the graph that a call has used to the front of a list, which other threads may be walking.

    They then miss their own graph and compile it again, until Dynamo's limit leaves the model uncompiled.
    """
    eval_frame: Any = torch._C._dynamo.eval_frame
    eval_frame._set_lru_cache(False)


def _caller(graph: Graph, traced: Graph, weights: Weights, options: Options) -> Callable[..., Any]:
    """A function of the compiled graph and its arguments."""
    can_replay, checks = _can_replay(graph, options), index_checks.IndexChecks(graph)
    may_guess = can_replay and weights.indices and checks.are_complete()
    finish = index_checks.enforce if checks.defer() else tuple
    if not can_replay:
        return functools.partial(weights.checked_call, finish)
    replay = Replay(graph, weights, options.graph_memory_mb * 2**20, finish)
    if may_guess:
        head_start.install(traced, [weights.indices[0], *replay.input_indices], replay.guess)
    return replay


def compile_graph(
    traced: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    settings = Options.parse(options)
    _keep_graphs_in_order()
    graph = analysis.copy_graph(traced.graph)
    passes.rewrite(graph, _for_device(graph, settings))
    _warn_of_gradients(graph)
    if analysis.is_one_call(graph):
        return traced.forward  # nothing to fuse, and eager has less overhead
    weights = Weights(traced, example_inputs)
    call = _caller(graph, traced.graph, weights, settings)
    kernels = _bind_ops(graph) | ({copies.KERNEL} if isinstance(call, Replay) else set())

    inductor.realise_shared_glue(graph)
    with ThreadPoolExecutor(1) as builder:
        built = builder.submit(build.build, kernels)
        compiled = inductor.compile_glue(_module_for(graph, traced), example_inputs, mode, weights.cache_tag)
        built.result()
    return lambda *args: call(compiled, args)
