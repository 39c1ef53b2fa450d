import os
import subprocess
import sys
from pathlib import Path

import pytest
import skimage.data
import torch
import transformers
from models import build
from PIL import Image

pytest.importorskip("ray.data")
parquet = pytest.importorskip("pyarrow.parquet")

SCRIPT = Path(__file__).parent.parent / "examples" / "embed_folder.py"


def embed_folder(home, *arguments):
    """On a Ray instance of its own that talks to no other host."""
    # Without this file Ray asks the clouds' metadata services where it is, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        "HOME": str(home),
        "HF_HUB_OFFLINE": "1",
        "RAY_ADDRESS": "local",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to the loopback address
        "TORCHDYNAMO_DISABLE": str(int(not torch.cuda.is_available())),  # Inductor is slow on a CPU
    }
    command = [sys.executable, SCRIPT, *arguments]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=600)


def test_embeds_files_as_users_save_them_and_lists_the_unreadable(tmp_path):
    model, processor = build("CLIPModel").float(), transformers.CLIPImageProcessor(size=112, crop_size=112)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    folder, output = tmp_path / "my photos", tmp_path / "out.parquet"
    (folder / "2024").mkdir(parents=True)
    good = {folder / "2024" / "cat.JPG": "L", folder / "café [1].png": "RGBA", folder / "007.webp": "RGB"}
    for path, mode in good.items():
        Image.fromarray(skimage.data.chelsea()).convert(mode).save(path)
    (folder / "00.jpg").write_bytes(b"not an image")
    (folder / "000.jpg").write_bytes((folder / "2024" / "cat.JPG").read_bytes()[:2000])
    (folder / "notes.txt").write_text("not an image, and does not claim to be")

    result = embed_folder(tmp_path, folder, output, "--model", tmp_path / "model", "--batch-size", "2")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("unreadable: ") == 2 and "000.jpg: image file is truncated" in result.stdout
    assert "5/5" in result.stderr
    rows = {Path(row["path"]): row["embedding"] for row in parquet.read_table(output).to_pylist()}
    assert rows.keys() == good.keys()
    for path, embedding in rows.items():
        features = model.get_image_features(**processor(Image.open(path).convert("RGB"), return_tensors="pt"))
        expected = features.pooler_output[0]
        assert (torch.tensor(embedding) - expected).norm() < 1e-2 * expected.norm()

    written = output.read_bytes()
    again = embed_folder(tmp_path, folder, output)
    assert again.returncode and "must be a new file" in again.stderr and output.read_bytes() == written
