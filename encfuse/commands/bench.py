"""Time a checkpoint's encoders against eager PyTorch and Inductor, on this machine."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from encfuse.accelerated import accelerate, restore
from encfuse.commands.checkpoints import inputs_for, load_towers
from encfuse.passes.nodes import tensors_in
from encfuse.report import explain
from encfuse.testing import worst_row_error
from encfuse.timing import median_ms, seconds

_COLUMNS = (
    "batch",
    "eager ms",
    "Inductor ms",
    "encfuse ms",
    "vs eager",
    "vs Inductor",
    "difference",
    "set-up s",
)


def _print_row(*cells: Any) -> None:
    print(
        "".join(f"{cell:>{len(title) + 2}}" for cell, title in zip(cells, _COLUMNS, strict=True)), flush=True
    )


def _steady_ms(call: Callable[[], Any]) -> float:
    for _ in range(3):  # both compilers have captured their CUDA graph by then
        call()
    return median_ms(call)


def _compare(tower: Any, batch: int, precision: str | None) -> None:
    inputs = inputs_for(tower, batch)
    call = functools.partial(tower, **inputs)
    expected, eager = tensors_in(call())[0], _steady_ms(call)
    inductor = _steady_ms(functools.partial(torch.compile(tower, mode="reduce-overhead"), **inputs))
    torch.compiler.reset()  # frees Inductor's graphs, and keeps the next batch's sizes static

    accelerate(tower, precision=precision)
    set_up, ours = seconds(call), _steady_ms(call)
    difference = worst_row_error(tensors_in(call())[0], expected)
    restore(tower)
    times = (f"{ms:.2f}" for ms in (eager, inductor, ours))
    speed_ups = (f"{ms / ours:.2f}x" for ms in (eager, inductor))
    _print_row(batch, *times, *speed_ups, f"{difference:.1e}", f"{set_up:.0f}")


@torch.no_grad()
def run(model: str, dtype: str | None, precision: str | None, batches: list[int]) -> None:
    towers = load_towers(model, dtype, with_weights=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        print("No GPU: the ops run as their PyTorch references, so expect no speed-up.")
    for path, tower in towers.items():
        coverage = explain(tower.to(device), **inputs_for(tower, 1)).coverage
        print(f"\n{path}, {next(tower.parameters()).dtype}, coverage {coverage:.1%}")
        _print_row(*_COLUMNS)
        for batch in batches:
            _compare(tower, batch, precision)
