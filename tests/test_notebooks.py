"""Execute the notebooks on tiny checkpoints."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks import programs

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

ROOT = Path(__file__).parent.parent
TINY = programs.Setup("cpu", torch.float32, is_tiny=True)
WITHOUT_INDUCTOR = f"""
import runpy, encfuse.backend
encfuse.backend.compile_graph = runpy.run_path({str(ROOT / "tests" / "watch.py")!r})["Watch"]().backend
"""


def clip():
    return TINY.clip(), transformers.CLIPProcessor(transformers.CLIPImageProcessor(), programs.tokenizer())


def swin():
    return programs.classification(TINY).model.model, transformers.ViTImageProcessor()


def gemma():
    return programs.gemma(TINY).model, transformers.Gemma4ImageProcessor(max_soft_tokens=70)


@pytest.mark.parametrize(
    ("name", "checkpoint"),
    [("clip_search", clip), ("swin_classification", swin), ("gemma_soft_tokens", gemma)],
)
def test_shows_pictures_the_report_and_a_chart(name, checkpoint, tmp_path, monkeypatch):
    for part in checkpoint():
        part.save_pretrained(tmp_path)
    monkeypatch.setenv("MODEL", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples" / f"{name}.ipynb", as_version=4)
    if not torch.cuda.is_available():  # Inductor is slow on a CPU
        notebook.cells.insert(0, nbformat.v4.new_code_cell(WITHOUT_INDUCTOR))
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=ROOT / "examples")

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2
    (coverage,) = re.findall(r"coverage ([\d.]+)%", "".join(output.get("text", "") for output in outputs))
    assert float(coverage) > 90
