"""Time eager, the peers and encfuse side by side: `python -m benchmarks.run [ROW ...]`."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.contender import CONTENDERS
from benchmarks.rows import ROWS
from encfuse.testing import ERROR_RATIO

PEERS = ["eager-graph", "reduce-overhead", "frozen-cudnn", "frozen-efficient", "frozen-autotune"]
Figures = dict[str, Any]


class Worker:
    def __init__(self, row: str, contender: str, kernels: bool = False, **environment: str) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.contender", row, contender, *["--kernels"] * kernels],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | environment,
        )

    def wait_until_compiled(self) -> "Worker":
        assert self._process.stdout
        self._process.stdout.readline()
        return self

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def measure(self) -> Figures:
        assert self._process.stdin and self._process.stdout
        if self._process.poll() is None:
            print(file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()

        with self._log:
            self._log.seek(0)
            return dict(json.loads(line)) if line else {"failed": self._log.read()[-2000:]}


def side_by_side(pairs: list[tuple[str, str]], jobs: int, kernels: bool) -> dict[str, dict[str, Figures]]:
    """Processes compile together, and are then timed one at a time."""
    results: dict[str, dict[str, Figures]] = {}
    for first in range(0, len(pairs), jobs):
        wave = pairs[first : first + jobs]
        workers = [
            Worker(*pair, kernels, TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1") for pair in wave
        ]
        for worker in workers:
            worker.wait_until_compiled()
        for (row, contender), worker in zip(wave, workers, strict=True):
            results.setdefault(row, {})[contender] = figures = worker.measure()
            print_figures(row, contender, figures)
        for worker in workers:
            worker.close()
    return results


def start_up(row: str) -> Figures:
    """The first call's time less Dynamo's own trace, with empty caches and in a later process."""
    with tempfile.TemporaryDirectory() as folder:
        names = ("ENCFUSE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        caches = {name: f"{folder}/{name}" for name in names}
        times = []
        for contender in ("trace-only", "encfuse", "encfuse"):
            worker = Worker(row, contender, False, **caches).wait_until_compiled()
            times.append(worker.measure()["first_call_s"])
            worker.close()
    trace, cold, warm = times
    return {"trace_s": trace, "cold_s": cold - trace, "warm_s": warm - trace}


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


def summarise(results: dict[str, dict[str, Figures]]) -> bool:
    """Print a table of the rows, and return whether encfuse gave the same answer on all of them."""
    print(
        "\n| Row | Eager, ms | Best peer | Peer, ms | encfuse, ms | Speed-up | MB | Peer's MB | Error ratio |"
    )
    print("|---|--:|---|--:|--:|--:|--:|--:|--:|")
    speed_ups, all_right = [], True
    for row, by_contender in results.items():
        ran = {name: figures for name, figures in by_contender.items() if "ms" in figures}
        all_right &= "encfuse" in ran or "encfuse" not in by_contender
        peers = [name for name in PEERS if name in ran]
        if not {"eager", "encfuse"} <= ran.keys():
            continue
        best = min(peers or ["eager"], key=lambda name: ran[name]["ms"])
        ours, eager, peer = ran["encfuse"], ran["eager"], ran[best]
        ratio = max(ours["errors"]) / max(eager["errors"])
        all_right &= ratio <= ERROR_RATIO
        speed_ups.append(peer["ms"] / ours["ms"])
        print(
            f"| {row} | {eager['ms']:.3g} | {best} | {peer['ms']:.3g} | {ours['ms']:.3g} "
            f"| {speed_ups[-1]:.2f}x | {ours['peak_mb']:.0f} | {peer['peak_mb']:.0f} | {ratio:.2f} |"
        )
    if speed_ups:
        print(f"\nGeometric mean: {statistics.geometric_mean(speed_ups):.2f}x")
    return all_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=["eager", *PEERS, "encfuse"])
    parser.add_argument("--kernels", action="store_true", help="also print the time in each kernel")
    parser.add_argument(
        "--start-up", nargs="+", choices=ROWS, default=[], metavar="ROW", help="time a first call"
    )
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile at once")
    parser.add_argument("--commit", help="the commit to record, where there is no git checkout")
    parser.add_argument("--output", type=Path, help="by default benchmarks/results/<commit>.json")
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"no such row: {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    commit = (
        options.commit
        or subprocess.check_output(["git", "describe", "--always", "--dirty"], text=True).strip()
    )

    results = side_by_side(
        [(row, name) for name, row in itertools.product(options.contenders, options.rows or ROWS)],
        options.jobs,
        options.kernels,
    )
    start_ups = {row: start_up(row) for row in options.start_up}
    record = {
        "commit": commit,
        "card": torch.cuda.get_device_name(),
        "versions": {
            "torch": torch.__version__,
            "transformers": transformers.__version__,
            "cuda": torch.version.cuda,
        },
        "rows": results,
        "start_up": start_ups,
    }
    output = options.output or Path(__file__).parent / "results" / f"{commit}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(json.dumps(record, indent=1) + "\n")
    all_right = summarise(results)
    for row, times in start_ups.items():
        print(f"Start-up of {row}: {times['cold_s']:.1f} s with empty caches, {times['warm_s']:.1f} s later")
    if not all_right:
        sys.exit("encfuse failed, or did not give the same answer")


if __name__ == "__main__":
    main()
