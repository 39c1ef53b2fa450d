"""Install as a user would, into an empty environment outside the checkout: `make test-install`."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from models import build

pytestmark = pytest.mark.install

ROOT = Path(__file__).parent.parent
JOB = """
import copy, sys, torch, transformers, encfuse, encfuse.testing
assert encfuse.__file__.startswith(sys.prefix)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.AutoModel.from_pretrained("model").half().to(device)
pixels = torch.randn(2, 3, 112, 112, device=device)
with torch.no_grad():
    eager, wide = model(pixels), copy.deepcopy(model).float()(pixels)
    encfuse.testing.assert_same_answer(torch.compile(model, backend="encfuse")(pixels), eager, wide)
    encfuse.testing.assert_same_answer(encfuse.accelerate(model)(pixels), eager, wide)
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Shared, because PyTorch is gigabytes and the kernels take minutes."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, with_pip=True)
    return folder


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl")).as_uri()


def git_url(_):
    return ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # an older pip insists on a host


@pytest.mark.parametrize("source", [wheel, git_url])
def test_runs_and_builds_kernels_without_a_cuda_toolkit(source, prefix, tmp_path):
    hidden = ("CUDA_HOME", "CUDA_PATH", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment |= {"PATH": f"{prefix}/bin:/usr/bin:/bin", "ENCFUSE_CACHE_DIR": str(prefix / "cache")}

    def python(*arguments):
        command = [prefix / "bin" / "python", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    python("-m", "pip", "uninstall", "--yes", "encfuse")
    python("-m", "pip", "install", f"encfuse[compiler] @ {source(tmp_path)}")
    (nvcc,) = [line for line in python("-m", "encfuse", "doctor").splitlines() if line.startswith("nvcc")]
    assert str(prefix) in nvcc
    build("CLIPVisionModel", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    python("-m", "encfuse", "build", "model")
    assert len(list((prefix / "cache").glob("*.kernel"))) > 10
    python("-c", JOB)
