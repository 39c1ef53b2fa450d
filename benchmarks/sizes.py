"""What a new image size costs a Swin backbone under `accelerate`: `python -m benchmarks.sizes`."""

import argparse
import functools
import random
import statistics

import torch

import encfuse
from benchmarks import rows
from benchmarks.programs import Setup
from encfuse.timing import median_ms, seconds

FAMILIES = {"swin-t": rows.SWIN_T, "swin-l": rows.SWIN_L_BACKBONE}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=FAMILIES, default="swin-t")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    setup, draw = Setup("cuda", torch.float16), random.Random(0)
    model = setup.stock("SwinBackbone", **FAMILIES[options.model].config | {"out_indices": [1, 2, 3, 4]})
    sizes = [
        (800, 1216),
        (800, 1215),
        *((draw.randint(400, 800), draw.randint(600, 1333)) for _ in range(49)),
    ]
    calls = [functools.partial(model, setup.pixels(1, *size)) for size in sizes]
    eager = median_ms(calls[0])

    encfuse.accelerate(model)
    first, *later = map(seconds, calls)
    print(f"First call: {first:.0f} s")
    print(f"{len(later)} new sizes: median {statistics.median(later):.2f} s, worst {max(later):.2f} s")
    traced, general = map(median_ms, calls[:2])
    print(f"At 800 x 1216: eager {eager:.2f} ms, first size {traced:.2f} ms, later size {general:.2f} ms")


if __name__ == "__main__":
    main()
