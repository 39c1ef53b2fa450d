"""Direct calls against each op's PyTorch form, eager and compiled: `python -m benchmarks.op_sweep`."""

import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.op_calls import calls
from encfuse.ops.op import OPS
from encfuse.timing import median_ms

_BATCHES = (3, 100)
_BACK_TO_BACK, _SECONDS = 10, 0.1

type Contenders = dict[str, Callable[[], Any]]


def points() -> Iterator[tuple[str, Contenders]]:
    """Each contender has been called once."""
    for batch in _BATCHES:
        for name, call in calls(batch).items():
            if "quantise" in name:  # FP8 stands apart
                continue
            op = OPS[getattr(torch.ops.encfuse, name).default](*call.args)
            compiled = torch.compile(op.reference, dynamic=False)
            contenders: Contenders = {"encfuse": call, "eager": op.reference, "inductor": compiled}
            for contender in contenders.values():
                contender()
            yield f"{name}-{batch}", contenders


def _microseconds(call: Callable[[], Any]) -> float:
    return median_ms(lambda: [call() for _ in range(_BACK_TO_BACK)], _SECONDS) * 1e3 / _BACK_TO_BACK


def report(prepared: list[tuple[str, Contenders]]) -> None:
    print("| Op and batch | encfuse, µs | Eager | Inductor | Speed-up |\n|---|--:|--:|--:|--:|")
    speed_ups = []
    for name, contenders in prepared:
        ours, *peers = map(_microseconds, contenders.values())
        speed_ups.append(min(peers) / ours)
        print(f"| {name} | {ours:.1f} | {peers[0]:.1f} | {peers[1]:.1f} | {speed_ups[-1]:.2f}x |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(speed_ups):.2f}x")


@torch.no_grad()
def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("the benchmark needs a GPU")
    report(list(points()))


if __name__ == "__main__":
    main()
