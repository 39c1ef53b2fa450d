"""One contender on one row, in a process of its own. `benchmarks.run` starts it.

It compiles, prints a line, waits for a line on its input, measures, and prints its figures as JSON. If
the GPU is not idle, it prints no figures and waits again.
"""

import contextlib
import copy
import gc
import json
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch.nn.attention import SDPBackend, sdpa_kernel

import encfuse
from benchmarks import torch_fp8
from benchmarks.rows import ROWS, Inputs
from encfuse.passes.nodes import tensors_in
from encfuse.testing import worst_row_error
from encfuse.timing import median_ms, seconds

type Call = Callable[[], Any]
_TIMED_SECONDS = 0.6  # the card is limited by power, and takes a while to settle
_PROBED_SECONDS = 0.04
_CHECKED_PARTS = 4  # of the batch, so that the wide model's memory stays small


def _compiled(**settings: Any) -> Callable[[torch.nn.Module, Inputs], Call]:
    def make(model: torch.nn.Module, inputs: Inputs) -> Call:
        fast = torch.compile(model, **settings)
        return lambda: fast(**inputs)

    return make


def _frozen(mode: str) -> Callable[[torch.nn.Module, Inputs], Call]:
    def make(model: torch.nn.Module, inputs: Inputs) -> Call:
        torch._inductor.config.freezing = True  # as an option, it would copy every weight on each call
        return _compiled(mode=mode)(model, inputs)

    return make


def _accelerated(model: torch.nn.Module, inputs: Inputs) -> Call:
    encfuse.accelerate(model)
    return lambda: model(**inputs)


def _eager_graph(model: torch.nn.Module, inputs: Inputs) -> Call:
    static = copy.deepcopy(inputs)
    model(**static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = model(**static)

    def call() -> Any:
        for name, tensor in inputs.items():
            static[name].copy_(tensor)
        graph.replay()
        return outputs

    return call


CONTENDERS: dict[str, tuple[Callable[[torch.nn.Module, Inputs], Call], SDPBackend | None]] = {
    "eager": (lambda model, inputs: lambda: model(**inputs), None),
    "eager-graph": (_eager_graph, None),
    "reduce-overhead": (_compiled(mode="reduce-overhead"), None),
    "frozen-cudnn": (_frozen("reduce-overhead"), SDPBackend.CUDNN_ATTENTION),
    "frozen-efficient": (_frozen("reduce-overhead"), SDPBackend.EFFICIENT_ATTENTION),
    "frozen-autotune": (_frozen("max-autotune"), None),
    "encfuse": (_compiled(backend="encfuse"), None),
    "encfuse-direct": (_compiled(backend="encfuse", options={"cuda_graphs": False}), None),
    "encfuse-accelerate": (_accelerated, None),
    "encfuse-fp8": (_compiled(backend="encfuse", options={"precision": "fp8"}), None),
    "torch-fp8": (lambda model, inputs: _frozen("reduce-overhead")(torch_fp8.convert(model), inputs), None),
    # Freezing Gemma takes many minutes.
    "torch-fp8-unfrozen": (
        lambda model, inputs: _compiled(mode="reduce-overhead")(torch_fp8.convert(model), inputs),
        None,
    ),
}


def kernel_times(call: Call) -> dict[str, tuple[int, float]]:
    """Launches and microseconds by kernel. Kernels overlap, so each is charged from the end of the last."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(call)
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    times: defaultdict[str, list[float]] = defaultdict(list)
    end = min(event.time_range.start for event in events)
    for event in sorted(events, key=lambda event: event.time_range.end):
        times[event.name].append(event.time_range.end - end)
        end = event.time_range.end
    return {name: (len(spans), round(sum(spans), 1)) for name, spans in times.items()}


def _gpu_is_shared() -> bool:
    """A process that was stopped in the middle of a launch can keep its turns at the GPU."""
    tiny = torch.zeros(1, device="cuda").zero_
    times: list[float] = []
    while sum(times) < _PROBED_SECONDS:
        times.append(seconds(tiny))
    return sum(time for time in times[1:] if time > 5e-4) > _PROBED_SECONDS / 4


def _errors(outputs: Any, name: str) -> list[float]:
    """The worst row of each output, against the model in a wider dtype."""
    model, inputs = ROWS[name].build()
    wide = torch.float64 if ROWS[name].dtype == torch.float32 else torch.float32

    model.to(wide)
    inputs = {key: x.to(wide) if x.is_floating_point() else x for key, x in inputs.items()}
    chunks = zip(*(x.split(-(-len(x) // _CHECKED_PARTS)) for x in inputs.values()), strict=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        parts = [tensors_in(model(**dict(zip(inputs, chunk, strict=True)))) for chunk in chunks]
    exact = map(torch.cat, zip(*parts, strict=True))
    return [worst_row_error(*pair) for pair in zip(tensors_in(outputs), exact, strict=True)]


@torch.no_grad()
def main(name: str, contender: str, with_kernels: bool) -> None:
    report, sys.stdout = sys.stdout, sys.stderr
    make, attention = CONTENDERS[contender]
    model, inputs = ROWS[name].build()
    # Otherwise an fp32 convolution's rounding would hide any error of the matrix products.
    torch.backends.cudnn.allow_tf32 = contender != "eager" or ROWS[name].allows_tf32

    def backends() -> contextlib.AbstractContextManager[Any]:
        return (
            sdpa_kernel([attention, SDPBackend.MATH], set_priority=True)
            if attention
            else contextlib.nullcontext()
        )

    with ROWS[name].settings(), backends():
        call = make(model, inputs)
        figures: dict[str, Any] = {"first_call_s": seconds(call)}
        for _ in range(3):
            seconds(call)
        outputs = [x.clone() for x in tensors_in(call())]
    figures["errors"] = _errors(outputs, name)
    del outputs
    with ROWS[name].settings(), backends():
        gc.collect()
        torch.cuda.empty_cache()
        print("ready", file=report, flush=True)
        while (go := sys.stdin.readline()) and _gpu_is_shared():
            print("{}", file=report, flush=True)
        if not go:
            return

        torch.cuda.reset_peak_memory_stats()
        median_ms(call, _TIMED_SECONDS / 3)
        figures["ms"] = median_ms(call, _TIMED_SECONDS)
        figures["peak_mb"] = torch.cuda.max_memory_reserved() / 2**20
        if with_kernels:
            figures["kernels"] = kernel_times(call)

    print(json.dumps(figures), file=report, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], "--kernels" in sys.argv)
