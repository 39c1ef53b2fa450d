"""Wall time of a call, with the GPU's work included."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def median_ms(call: Callable[[], Any], duration: float = 0.6, fewest: int = 3) -> float:
    """Over back-to-back calls. A card that is limited by power takes about half a second to settle."""
    times: list[float] = []
    end = time.perf_counter() + duration
    while len(times) < fewest or time.perf_counter() < end:
        times.append(seconds(call))
    return 1e3 * statistics.median(times)
