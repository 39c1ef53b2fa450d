"""A row's first call, less Dynamo's own work: the time in the backend, and in the graphs that it returns.

Rows import and trace side by side, and take turns at the part that is timed.
"""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import filelock
import torch

from benchmarks.rows import ROWS
from encfuse import backend
from encfuse.timing import seconds

_CACHES = ("ENCFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@torch.no_grad()
def first_call_seconds(name: str, turn: filelock.BaseFileLock) -> float:
    spent = []

    def timed(function: Callable[..., Any], *args: Any) -> Any:
        results = []
        with turn:
            spent.append(seconds(lambda: results.append(function(*args))))
        return results[0]

    def timed_backend(*args: Any) -> Callable[..., Any]:
        return functools.partial(timed, timed(backend.compile_graph, *args))

    model, inputs = ROWS[name].build()
    with ROWS[name].settings():
        torch.compile(model, backend=timed_backend)(**inputs)
    return sum(spent)


def time_start_ups(rows: Sequence[str], jobs: int) -> Iterator[tuple[str, dict[str, float]]]:
    """Of each row, with empty caches and in a later process."""

    def start_twice(row: str) -> dict[str, float]:
        command = [sys.executable, "-m", "benchmarks.start_up", row, f"{folder}/turn"]
        environment = os.environ | {name: f"{folder}/{row}/{name}" for name in _CACHES}
        return {key: float(subprocess.check_output(command, env=environment)) for key in ("cold_s", "warm_s")}

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        yield from zip(rows, pool.map(start_twice, rows), strict=True)


if __name__ == "__main__":
    print(first_call_seconds(sys.argv[1], filelock.FileLock(sys.argv[2])))
