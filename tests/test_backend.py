import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from models import build, check, compiled, images, prepare
from torch import nn

import encfuse
import encfuse.backend

ROOT = Path(__file__).parent.parent


def small(device="cpu"):
    model = prepare(nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 16)), device)
    return model, torch.randn(70, 16, device=device).half()


def test_unknown_option_lists_the_known_ones():
    model, x = small()
    with pytest.raises(
        Exception,
        match="no option 'cudagraphs'; its options are precision, cuda_graphs, graph_memory_mb",
    ):
        compiled(model, options={"cudagraphs": True})(x)


@torch.library.custom_op("encfuse_tests::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(torch.empty_like)


def test_custom_op_after_a_long_chain_of_ours(monkeypatch):
    monkeypatch.setattr(encfuse.backend, "_bind_ops", lambda _: set())  # keep the ops opaque, as on a GPU
    weight = torch.randn(16, 16).half() / 100

    def chain(x):
        for _ in range(60):
            x = x + torch.nn.functional.linear(x, weight)
        return double(x)

    x = torch.randn(4, 16).half()
    assert torch.equal(compiled(chain)(x), chain(x))


def test_inference_mode(device):
    model, x = small(device)
    with torch.inference_mode():
        check(compiled(model), model, x.clone())


def test_report_says_what_was_left_and_why():
    report = encfuse.explain(build("CLIPVisionModel", dtype=torch.float64), **images())
    assert report.coverage == 0 and not report.ops
    (left,) = [left for left in report.unfused if left.module.endswith("layers.1.mlp.fc2")]
    assert left.module.removeprefix("vision_model.") == "encoder.layers.1.mlp.fc2"
    assert left.operator == "linear" and "float64" in left.reason
    assert "float64" in str(report)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.add_(1) * 2, "writes to its inputs"),
        (lambda x: x + torch.rand_like(x), "random numbers"),
        (lambda x: x[1:], "view of an input"),
    ],
)
def test_report_says_why_a_graph_is_not_replayed(function, reason):
    (obstacle,) = encfuse.explain(function, torch.ones(4)).not_replayed
    assert reason in obstacle


def test_importing_changes_nothing():
    script = """
import torch, torch._dynamo, torch._inductor.config as inductor
def state():
    return inductor.get_config_copy(), torch._dynamo.config.get_config_copy(), torch.cuda.is_initialized()
before = state()
import encfuse, encfuse.backend
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_wheel_holds_every_source_file(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout

    run(sys.executable, "-m", "build", "--outdir", tmp_path)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    sources = [
        name for name in run("git", "ls-files", "encfuse", "ops", "passes", "csrc").split() if "." in name
    ]
    assert {"encfuse/" + name.removeprefix("encfuse/") for name in sources} <= packed
