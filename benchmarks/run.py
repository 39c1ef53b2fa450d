"""Time eager, the peers and encfuse side by side: `python -m benchmarks.run [ROW ...]`."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.contender import CONTENDERS
from benchmarks.rows import PUBLISHED, ROWS, SWEEP
from benchmarks.start_up import time_start_ups
from benchmarks.workers import Figures, side_by_side
from encfuse.testing import ERROR_RATIO

PEERS = ["eager-graph", "reduce-overhead", "frozen-cudnn", "frozen-efficient", "frozen-autotune"]
# Each has a table of its own. FP8 does not promise the same answer.
SAME_ANSWER = ["encfuse", "encfuse-accelerate"]
IN_FP8 = ["encfuse-fp8", "torch-fp8", "torch-fp8-unfrozen"]


def print_figures(row: str, contender: str, figures: Figures) -> None:
    if "failed" in figures:
        print(f"{row:14} {contender:17} failed: {figures['failed'].strip().splitlines()[-1:]}", flush=True)
        return
    print(
        f"{row:14} {contender:17} {figures['ms']:8.3f} ms {figures['peak_mb']:7.0f} MB"
        f"  error {max(figures['errors']):.1e}  first call {figures['first_call_s']:.0f} s",
        flush=True,
    )
    for name, (count, total) in sorted(figures.get("kernels", {}).items(), key=lambda item: -item[1][1]):
        print(f"  {total:9.1f} us {count:4} x {total / count:7.1f}  {name[:80]}")


def summarise(results: dict[str, dict[str, Figures]], subject: str) -> bool:
    """Print a table of one contender's rows, and return whether it ran and was right on all of them."""
    print(
        f"\n| Row | Eager, ms | {subject}, ms | MB | Error ratio | Best peer | Its ms | Its MB | Speed-up |"
    )
    print("|---|--:|--:|--:|--:|---|--:|--:|--:|")
    speed_ups, all_right = [], True
    for row, by_contender in results.items():
        ran = {name: figures for name, figures in by_contender.items() if "ms" in figures}
        all_right &= subject in ran or subject not in by_contender
        peers = [name for name in PEERS if name in ran]
        if not {"eager", subject} <= ran.keys():
            continue
        ours, eager = ran[subject], ran["eager"]
        ratio = max(ours["errors"]) / max(eager["errors"])
        all_right &= ratio <= ERROR_RATIO or subject in IN_FP8
        cells = [row, f"{eager['ms']:.3g}", f"{ours['ms']:.3g}", f"{ours['peak_mb']:.0f}", f"{ratio:.2f}"]
        if peers:
            best = min(peers, key=lambda name: ran[name]["ms"])
            speed_ups.append(ran[best]["ms"] / ours["ms"])
            cells += [best, f"{ran[best]['ms']:.3g}", f"{ran[best]['peak_mb']:.0f}", f"{speed_ups[-1]:.2f}x"]
        print(f"| {' | '.join(cells)} |")
    if speed_ups:
        print(f"\nGeometric mean: {statistics.geometric_mean(speed_ups):.2f}x")
    return all_right


def _pairs(requests: list[str], contenders: list[str]) -> list[tuple[str, str]]:
    split = (request.partition(":") for request in requests)
    return [(row, name) for row, _, names in split for name in (names.split(",") if names else contenders)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW[:CONTENDER,...]",
        help=f"{', '.join(ROWS)}; by default all but the sweep's",
    )
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["eager", *PEERS, "encfuse"])
    parser.add_argument("--sweep", action="store_true", help="other batches, models and dtypes")
    parser.add_argument("--kernels", action="store_true", help="also print the time in each kernel")
    parser.add_argument(
        "--start-up", nargs="+", choices=ROWS, default=[], metavar="ROW", help="time a first call"
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile at once")
    parser.add_argument("--time-limit", type=float, default=math.inf, metavar="SECONDS", help="for the rows")
    parser.add_argument("--commit", help="the commit to record, where there is no git checkout")
    parser.add_argument("--output", type=Path, help="by default benchmarks/results/<commit>.json")
    options = parser.parse_args()
    pairs = _pairs(options.rows or list(SWEEP if options.sweep else PUBLISHED), options.contenders)
    for row, contender in pairs:
        if row not in ROWS or contender not in CONTENDERS:
            parser.error(f"no such row or contender: {row}:{contender}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")

    commit = (
        options.commit
        or subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    )
    results: dict[str, dict[str, Figures]] = {row: {} for row in ROWS if row in dict(pairs)}
    start_ups: dict[str, Figures] = {}
    versions = {
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "cuda": torch.version.cuda,
    }
    record = {"commit": commit, "card": torch.cuda.get_device_name(), "versions": versions}
    output = options.output or Path(__file__).parent / "results" / f"{commit}.json"
    output.parent.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        output.write_text(json.dumps(record | {"rows": results, "start_up": start_ups}, indent=1) + "\n")

    for row, times in time_start_ups(options.start_up, options.jobs):
        start_ups[row] = times
        print(f"Start-up of {row}: {times['cold_s']:.1f} s with empty caches, {times['warm_s']:.1f} s later")
        save()
    for row, contender, figures in side_by_side(pairs, options.jobs, options.kernels, options.time_limit):
        results[row][contender] = figures
        print_figures(row, contender, figures)
        save()
    verdicts = [summarise(results, name) for name in SAME_ANSWER + IN_FP8 if name in {x for _, x in pairs}]
    if not all(verdicts):
        sys.exit("encfuse failed, or did not give the same answer")


if __name__ == "__main__":
    main()
