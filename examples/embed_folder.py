"""Embed a folder of images with Ray Data, on every GPU of a machine or a cluster, into a Parquet file.

Set RAY_ADDRESS to use a cluster, whose nodes must all see the folder.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch
import transformers
from PIL import Image, ImageOps
from tqdm import tqdm

import encfuse

Batch = dict[str, np.ndarray]
SCHEMA = pa.schema({"path": pa.string(), "embedding": pa.list_(pa.float32())})


def read_image(path: str) -> tuple[Image.Image, str]:
    """An unreadable file gives a blank image and the reason, so that every batch has the same columns."""
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB"), ""
    except Exception as error:  # decoders raise all kinds
        return Image.new("RGB", (32, 32)), str(error) or type(error).__name__


def decode(batch: Batch, processor: Any) -> Batch:
    images, errors = zip(*map(read_image, batch["path"]), strict=True)
    inputs = processor(images=list(images), return_tensors="pt")
    return batch | {"error": np.array(errors)} | {name: x.numpy() for name, x in inputs.items()}


class Embedder:
    def __init__(self, name: str) -> None:
        self.device, self.dtype = ("cuda", torch.float16) if ray.get_gpu_ids() else ("cpu", torch.float32)
        model = transformers.AutoModel.from_pretrained(name).to(self.device, self.dtype)
        self.embed = getattr(encfuse.accelerate(model), "get_image_features", model)

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Batch:
        notes = {name: batch.pop(name) for name in ("path", "error")}
        inputs = transformers.BatchFeature({name: torch.tensor(x) for name, x in batch.items()})
        output = self.embed(**inputs.to(self.device, self.dtype))
        return notes | {"embedding": output.pooler_output.float().cpu().numpy()}


def embeddings(paths: list[str], model: str, processor: Any, batch_size: int) -> ray.data.Dataset:
    """CPU tasks decode, and one actor for each GPU embeds."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    files = ray.data.from_items(
        [{"path": x} for x in paths], override_num_blocks=-(-len(paths) // batch_size)
    )
    return files.map_batches(decode, fn_args=[processor], batch_size=batch_size).map_batches(
        Embedder,
        fn_constructor_args=[model],
        batch_size=batch_size,
        compute=ray.data.ActorPoolStrategy(size=max(gpus, 1)),
        num_gpus=min(gpus, 1),
    )


def write(dataset: ray.data.Dataset, output: Path, total: int) -> dict[str, str]:
    """Return the unreadable files, each with the reason."""
    unreadable = {}
    with pq.ParquetWriter(output, SCHEMA) as writer, tqdm(total=total, unit="image") as progress:
        for batch in dataset.iter_batches(batch_size=None):
            good = batch["error"] == ""
            writer.write_table(pa.table([list(batch[name][good]) for name in SCHEMA.names], SCHEMA))
            unreadable.update(zip(batch["path"][~good], batch["error"][~good], strict=True))
            progress.update(len(good))
    return unreadable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="searched at any depth")
    parser.add_argument("output", type=Path, help="a new Parquet file, with the columns path and embedding")
    parser.add_argument("--model", default="google/siglip-base-patch16-224", help="a hub name or a folder")
    parser.add_argument("--batch-size", type=int, default=128)
    options = parser.parse_args()
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    files = options.folder.resolve().rglob("*")
    paths = sorted(str(path) for path in files if path.suffix.lower() in suffixes and not path.is_dir())
    if not paths:
        sys.exit(f"no images in {options.folder}")
    if options.output.exists() or not options.output.parent.is_dir():
        sys.exit(f"{options.output} must be a new file in a folder that exists")
    if options.batch_size < 1:
        sys.exit("--batch-size must be 1 or more")
    model = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(model)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {options.model}: {str(error).splitlines()[0]}")

    ray.init(include_dashboard=False)
    ray.data.DataContext.get_current().enable_progress_bars = False  # they count blocks, and ours images
    unreadable = write(embeddings(paths, model, processor, options.batch_size), options.output, len(paths))
    for path, reason in sorted(unreadable.items()):
        print(f"unreadable: {path}: {reason}")
    print(f"Wrote {len(paths) - len(unreadable)} embeddings to {options.output}")


if __name__ == "__main__":
    main()
