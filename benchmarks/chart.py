"""Draw the README's chart from the benchmark's results: `python -m benchmarks.chart [RESULTS ...]`."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.rows import PUBLISHED
from benchmarks.run import PEERS

ROOT = Path(__file__).parent.parent
MODELS = {
    "text": "CLIP text L",
    "captions": "CLIP text embeddings",
    "layer": "One CLIP layer",
    "b32": "CLIP ViT-B/32",
    "b16": "CLIP ViT-B/16",
    "l14": "CLIP ViT-L/14",
    "so400m": "SigLIP so400m",
    "swin": "Swin",
    "swinv2": "Swinv2",
    "donut": "Donut",
    "gemma": "Gemma 4 vision",
}


def _label(row: str) -> str:
    family = row.partition("-")[0]
    return f"{MODELS.get(family, family)}, batch {PUBLISHED[row].batch} ({row})"


def _committed_at(path: Path) -> float:
    """A file that is not committed yet is the newest."""
    command = ["git", "log", "-1", "--format=%ct", "--", path]
    return float(subprocess.check_output(command, cwd=ROOT, text=True) or "inf")


def speed_ups(files: list[Path]) -> dict[str, tuple[float, float, str]]:
    """For each row: our time, the best peer's, and the card. A later file's rows replace earlier ones."""
    found = {}
    for record in (json.loads(path.read_text()) for path in files):
        for row, contenders in record.get("rows", {}).items():
            times = {name: figures["ms"] for name, figures in contenders.items() if "ms" in figures}
            if "encfuse" in times and (peers := [times[name] for name in PEERS if name in times]):
                found[row] = times["encfuse"], min(peers), record["card"]
    return {_label(row): found[row] for row in PUBLISHED if row in found}


def draw(rows: dict[str, tuple[float, float, str]]) -> Figure:
    figure = Figure(figsize=(9, 1.1 + 0.26 * len(rows)), layout="constrained")
    axis = figure.subplots()
    ours, peers, cards = zip(*rows.values(), strict=True)
    bars = axis.barh(list(rows), [peer / ms for ms, peer in zip(ours, peers, strict=True)], color="#2a6fb0")
    labels = [f"{bar.get_width():.2f}x  ({ms:.3g} ms)" for bar, ms in zip(bars, ours, strict=True)]
    axis.bar_label(bars, labels, padding=4, fontsize=9)
    axis.axvline(1, color="black", linewidth=1, linestyle="--")
    axis.set_title(f"encfuse on an {' and an '.join(sorted(set(cards)))}", loc="left")
    axis.set_xlabel("Speed-up over the fastest set-up of Inductor and CUDA graphs")
    axis.margins(x=0.25, y=0.01)
    axis.invert_yaxis()
    axis.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="*", type=Path, help="oldest first; by default all that are kept")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "results.svg")
    options = parser.parse_args()
    files = options.results or sorted((ROOT / "benchmarks" / "results").glob("*.json"), key=_committed_at)
    if not (rows := speed_ups(files)):
        sys.exit("no row has times for both encfuse and a peer")
    with matplotlib.rc_context({"svg.hashsalt": "encfuse", "svg.fonttype": "none"}):  # a small, stable file
        draw(rows).savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
