"""Say what card, compiler and cache were found, and what will run."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import warnings

import torch

from encfuse import ops
from encfuse.ops import build, cache, copies, driver

_PACKAGES = ("encfuse", "torch", "transformers", "nvidia-cutlass")


def _say(topic: str, finding: str) -> None:
    print(f"{topic:<11}{finding}", flush=True)


def _version(program: str) -> str:
    printed = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    return next(iter(re.findall(r"\d+\.\d+\.\d+", printed)), "of unknown version")


def _check_compilers() -> bool:
    remedies = {
        "nvcc": (build.find_nvcc(), build.INSTALL_NVCC),
        "g++": (
            shutil.which("g++"),
            "nvcc and Inductor need it; install it with the system's package manager",
        ),
    }
    for name, (path, remedy) in remedies.items():
        _say(name, f"{_version(path)} at {path}" if path else f"not found: {remedy}")
    return all(path for path, _ in remedies.values())


def _runs_a_kernel(device: torch.device) -> bool:
    ones = torch.ones(64, 64, dtype=torch.float16, device=device)
    return bool((ops.linear(ones, ones) == 64).all())


def _what_runs(device: torch.device) -> str:
    with warnings.catch_warnings(record=True) as reasons:
        warnings.simplefilter("always")
        if not driver.has_kernels.__wrapped__(device):
            return str(reasons[-1].message)
    if not _runs_a_kernel(device):
        sys.exit(f"a test kernel gave the wrong answer on {device}")
    return "encfuse's kernels will run; a test product was right"


def run() -> None:
    _say("packages", ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES))
    has_compilers = _check_compilers()
    folder = cache.writable_folder()
    _say("cache", f"{folder}, with {len(list(folder.glob('*.kernel')))} kernels")
    if has_compilers:
        build.build([copies.KERNEL])
        _say("build", "a test kernel compiles")
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        _say(str(device), f"{torch.cuda.get_device_name(device)}: {_what_runs(device)}")
    if not torch.cuda.device_count():
        why = "PyTorch sees none" if torch.version.cuda else "this PyTorch was built without CUDA"
        _say("GPU", f"{why}. Models will give the same answer through Inductor, with no fused kernels.")
    if not has_compilers:
        sys.exit("encfuse cannot build its kernels here.")
