import re

import pytest
import torch
import transformers
from models import build, gemma, images, swin, text
from watch import watch  # noqa: F401

import encfuse
from encfuse import analysis
from encfuse.__main__ import main
from encfuse.accelerated import policy_for
from encfuse.ops import build as compiler
from encfuse.options import Options
from encfuse.report import rewritten_graphs

needs_nvcc = pytest.mark.skipif(compiler.find_nvcc() is None, reason="needs nvcc")


@pytest.fixture
def built(monkeypatch):
    """The kernels that were asked for. None is compiled."""
    kernels = set()
    monkeypatch.setattr(compiler, "build", kernels.update)
    return kernels


def needed(tower, inputs):
    graphs = rewritten_graphs(tower, (), inputs, policy_for(tower), Options())
    return {kernel for graph in graphs for op in analysis.op_calls(graph) for kernel in op.kernels()}


def test_build_takes_the_precision(built, tmp_path):
    build("CLIPVisionModel", hidden_size=384, intermediate_size=528).save_pretrained(tmp_path)
    main(["build", str(tmp_path), "--precision", "fp8"])
    products = {kernel.name.split("_")[2] for kernel in built if kernel.type_name.startswith("Linear")}
    assert products == {"f16", "Fp8"}


@needs_nvcc
def test_doctor_names_the_compiler_the_cache_and_what_will_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ENCFUSE_CACHE_DIR", str(tmp_path))
    main(["doctor"])
    output = capsys.readouterr().out
    assert compiler.find_nvcc() in output and str(tmp_path) in output and list(tmp_path.glob("*.kernel"))
    assert ("cuda:0" if torch.cuda.is_available() else "no fused kernels") in output


def test_doctor_fails_without_nvcc(monkeypatch, capsys):
    monkeypatch.setattr(compiler, "find_nvcc", lambda: None)
    with pytest.raises(SystemExit, match="cannot build"):
        main(["doctor"])
    assert "not found: pip install" in capsys.readouterr().out


def test_build_covers_other_batches_and_lengths_from_the_config_alone(tmp_path, built):
    model = build("CLIPModel")
    model.config.save_pretrained(tmp_path)
    main(["build", str(tmp_path)])
    wanted = needed(model.text_model, text(1, 9, padded=False)) | needed(model.vision_model, images(1))
    assert wanted and wanted <= built


@pytest.mark.parametrize(
    ("make", "header"),
    [
        (lambda: swin("SwinForImageClassification", depths=[1, 1]), "window_self_attention.cuh"),
        (lambda: gemma(num_hidden_layers=1), "qkv_heads.cuh"),
    ],
)
def test_build_knows_the_inputs_of_other_towers(make, header, tmp_path, built):
    make().save_pretrained(tmp_path)
    main(["build", str(tmp_path), "--dtype", "bfloat16"])
    assert any(kernel.header == header and "bf16" in kernel.type_name for kernel in built)


@pytest.mark.gpu
def test_nvcc_does_not_run_after_build(tmp_path, monkeypatch):
    model = build("CLIPTextModel")
    model.save_pretrained(tmp_path / "model")
    monkeypatch.setenv("ENCFUSE_CACHE_DIR", str(tmp_path / "cache"))
    main(["build", str(tmp_path / "model")])
    monkeypatch.setattr(compiler, "_compile", lambda *_: pytest.fail("nvcc ran"))
    encfuse.accelerate(model.cuda())
    for batch, length in ((1, 7), (300, 77)):
        assert model(**text(batch, length, "cuda")).last_hidden_state.isfinite().all()


def test_bench_prints_a_row_for_each_batch(tmp_path, capsys, request):
    if not torch.cuda.is_available():  # Inductor is slow to compile for the CPU
        request.getfixturevalue("watch")
        request.getfixturevalue("monkeypatch").setattr(torch, "compile", lambda tower, **_: tower)
    build("CLIPVisionModel", num_hidden_layers=1).save_pretrained(tmp_path)
    main(["bench", str(tmp_path), "--batch", "3"])
    output = capsys.readouterr().out
    (row,) = [line.split() for line in output.splitlines() if re.match(r" +3 ", line)]
    assert "coverage 100.0%" in output and all(float(ms) > 0 for ms in row[1:4]) and float(row[6]) < 1e-2


@pytest.mark.parametrize("command", ["bench", "build"])
def test_bad_model_gets_one_line(command, tmp_path):
    with pytest.raises(SystemExit, match=r"^cannot load [^\n]+$"):
        main([command, str(tmp_path)])
    transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=12)).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=r"has no text or image encoder$"):
        main([command, str(tmp_path)])
