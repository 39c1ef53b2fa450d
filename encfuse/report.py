"""`explain`: what an H100 would run for a call."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule

from encfuse import accelerated, analysis, passes
from encfuse.options import Options
from encfuse.passes.freeze import target_name
from encfuse.passes.nodes import LEFT_BECAUSE, SKIPPED, module_path
from encfuse.tracing import Policy, compiled_caller


class Unfused(NamedTuple):
    module: str
    operator: str
    reason: str


@dataclass
class Report:
    ops: Counter[str] = field(default_factory=Counter)
    unfused: list[Unfused] = field(default_factory=list)
    not_replayed: list[str] = field(default_factory=list)
    """For each graph that is launched directly and not as a CUDA graph, the reason."""
    skipped: list[str] = field(default_factory=list)
    """The rows that are not computed, because no output depends on them."""
    graphs: int = 0
    fused_flops: int = 0
    unfused_flops: int = 0

    @property
    def coverage(self) -> float:
        """The share of matrix product, convolution and attention FLOPs that runs inside encfuse ops."""
        return self.fused_flops / max(self.fused_flops + self.unfused_flops, 1)

    def _add(self, graph: Graph) -> None:
        self.graphs += 1
        self.skipped += graph.output_node().meta.get(SKIPPED, ())
        for call in analysis.op_calls(graph):
            self.ops[call.name] += 1
            self.fused_flops += int(call.flops())
        for node in analysis.leftovers(graph):
            self.unfused_flops += int(analysis.work_of(node).flops)
            reason = node.meta.get(LEFT_BECAUSE, "no rule matches it")
            self.unfused.append(Unfused(module_path(node), target_name(node), reason))
        if obstacle := analysis.replay_obstacle(graph):
            self.not_replayed.append(obstacle)

    def __str__(self) -> str:
        fused = ", ".join(f"{name} x{calls}" for name, calls in self.ops.most_common())
        lines = [f"coverage {self.coverage:.1%}", f"fused: {fused or 'nothing'}"]
        for reason in dict.fromkeys(left.reason for left in self.unfused):
            operators = Counter(left.operator for left in self.unfused if left.reason == reason)
            listed = ", ".join(f"{name} x{calls}" for name, calls in operators.most_common())
            lines.append(f"left to Inductor ({reason}): {listed}")
        lines += [f"skipped: {rows}" for rows in self.skipped]
        lines += [f"a graph is not replayed: {reason}" for reason in dict.fromkeys(self.not_replayed)]
        return "\n".join(lines)


def rewritten_graphs(
    model: Callable[..., Any], args: Any, kwargs: Any, policy: Policy, options: Options
) -> list[Graph]:
    """Call the model once, uncompiled and without gradients, and return what the passes make of it."""
    graphs = []

    def backend(module: GraphModule, _inputs: Any) -> Callable[..., Any]:
        graphs.append(analysis.copy_graph(module.graph))
        passes.rewrite(graphs[-1], options)
        return module.forward

    with torch.no_grad():
        compiled_caller(backend, policy)(getattr(model, "_orig_mod", model), args, kwargs)
    return graphs


def _options_of(model: Any) -> Options:
    """Those that `torch.compile` or `accelerate` was given for the model, or for the owner of the method."""
    wrapper = getattr(model, "forward", model)
    is_compiled = hasattr(wrapper, "_torchdynamo_orig_callable")
    compiler: Any = inspect.getclosurevars(wrapper).nonlocals.get("callback") if is_compiled else None
    while hasattr(compiler, "_torchdynamo_orig_backend"):
        compiler = compiler._torchdynamo_orig_backend
    if getattr(compiler, "compiler_name", None) == "encfuse":
        return Options.parse(getattr(compiler, "kwargs", {}).get("options"))
    return Options.parse(accelerated.options_in(getattr(model, "__self__", model)))


@torch.no_grad()
def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call the model once, uncompiled and without gradients, and report what encfuse would make of it."""
    report = Report()
    for graph in rewritten_graphs(model, args, kwargs, Policy(), _options_of(model)):
        report._add(graph)
    return report
