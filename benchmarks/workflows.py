"""Time `accelerate` through each library's own call: `python -m benchmarks.workflows [NAME ...]`.

Each program runs unaccelerated, with its towers under `torch.compile`, and after `accelerate`. The encoder's
time is that of the calls which the library makes to the towers, repeated on their own.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import encfuse
from benchmarks.programs import PROGRAMS, Program, Setup
from encfuse import towers
from encfuse.testing import worst_row_error
from encfuse.timing import median_ms, seconds

type Call = Callable[[], Any]
_ROUNDS = 5  # the contenders take turns, so that a drift in the clocks falls on all alike
_SECONDS_A_TURN = 0.2


def _encoder_calls(program: Program) -> list[tuple[nn.Module, Any, Any]]:
    """The calls by which a run enters its towers."""
    seen: dict[nn.Module, list[tuple[nn.Module, Any, Any]]] = {}
    found = towers.find(program.model)
    hooks = [
        part.register_forward_pre_hook(
            lambda part, args, kwargs: seen.setdefault(part, []).append((part, args, dict(kwargs))),
            with_kwargs=True,
        )
        for tower in found
        for part in tower
    ]
    program.run()
    for hook in hooks:
        hook.remove()
    return [call for tower in found for call in next((seen[part] for part in tower if part in seen), [])]


def _contender(program: Program, name: str) -> dict[str, Call]:
    calls = _encoder_calls(program)
    if name == "accelerate":
        encfuse.accelerate(program.model)
    elif name == "compile":
        for tower in {tower for tower, *_ in calls}:
            tower.compile(backend="encfuse")
    return {"call": program.run, "encoder": lambda: [tower(*args, **kwargs) for tower, args, kwargs in calls]}


@torch.no_grad()
@torch._dynamo.config.patch(recompile_limit=64)  # `torch.compile`'s towers share one limit
def measure(name: str, setup: Setup) -> dict[str, dict[str, float]]:
    torch._dynamo.reset()
    contenders = {key: _contender(PROGRAMS[name](setup), key) for key in ("eager", "compile", "accelerate")}
    figures = {key: {"first_call_s": seconds(calls["call"])} for key, calls in contenders.items()}
    expected = contenders["eager"]["call"]().flatten()
    for key, calls in contenders.items():
        figures[key]["difference"] = worst_row_error(calls["call"]().flatten(), expected)
    for part in ("call", "encoder"):
        for calls in 3 * list(contenders.values()):
            calls[part]()
        rounds = [[median_ms(x[part], _SECONDS_A_TURN) for x in contenders.values()] for _ in range(_ROUNDS)]
        for key, times in zip(contenders, zip(*rounds, strict=True), strict=True):
            figures[key][f"{part}_ms"] = statistics.median(times)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(PROGRAMS)}; all by default")
    parser.add_argument("--tiny", action="store_true", help="the tests' sizes, to try the script out")
    parser.add_argument("--output", type=Path, help="a JSON file for the figures")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"no such workflow: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available() and not options.tiny:
        parser.error("the published sizes need a GPU")

    print("| Workflow | Eager, ms | accelerate, ms | Encoder: eager | torch.compile | accelerate | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    results = {}
    for name in options.names or PROGRAMS:
        setup = Setup("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16, options.tiny)
        results[name] = eager, compiled, ours = measure(name, setup)
        times = [results[name][key]["call_ms"] for key in (eager, ours)]
        times += [figures["encoder_ms"] for figures in results[name].values()]
        ratio = results[name][ours]["encoder_ms"] / results[name][compiled]["encoder_ms"]
        print(f"| {name} | {' | '.join(f'{x:.3g}' for x in times)} | {ratio:.2f} |", flush=True)
        if options.output:
            options.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
