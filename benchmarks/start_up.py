"""A row's first call, less Dynamo's own work: the time in the backend, and in the graphs that it returns."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.rows import ROWS
from encfuse import backend
from encfuse.timing import seconds

_CACHES = ("ENCFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@torch.no_grad()
def first_call_seconds(name: str) -> float:
    spent = []

    def timed(function: Callable[..., Any], *args: Any) -> Any:
        results = []
        spent.append(seconds(lambda: results.append(function(*args))))
        return results[0]

    def timed_backend(*args: Any) -> Callable[..., Any]:
        return functools.partial(timed, timed(backend.compile_graph, *args))

    model, inputs = ROWS[name].build()
    with ROWS[name].settings():
        torch.compile(model, backend=timed_backend)(**inputs)
    return sum(spent)


def start_up(row: str) -> dict[str, float]:
    """With empty caches, and in a later process."""
    command = [sys.executable, "-m", "benchmarks.start_up", row]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {name: f"{folder}/{name}" for name in _CACHES}
        return {key: float(subprocess.check_output(command, env=environment)) for key in ("cold_s", "warm_s")}


if __name__ == "__main__":
    print(first_call_seconds(sys.argv[1]))
