"""Compile kernels with ninja and nvcc."""

import functools
import hashlib
import importlib.metadata
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import filelock
import ninja
from cuda.pathfinder import find_nvidia_binary_utility

from encfuse.ops import cache
from encfuse.ops.kernel import Kernel

_log = logging.getLogger("encfuse")

CSRC = Path(__file__).parent.parent / "csrc"

# No path reaches a command line, because nvcc hands its arguments to a shell. The build folder links to
# the headers, and the compiler comes from the environment.
_RULE = """\
rule nvcc
  command = "$$NVCC" -cubin -gencode=arch=compute_90a,code=sm_90a -std=c++20 -O3 -DNDEBUG $
    --expt-relaxed-constexpr -DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED -Icsrc -isystem cutlass $in -o $out
  description = $in
"""


class BuildError(RuntimeError):
    pass


@functools.cache
def find_nvcc() -> str | None:
    found: str | None = find_nvidia_binary_utility("nvcc")
    return found or shutil.which("nvcc")


@functools.cache
def _toolchain_digest() -> str:
    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildError(
            "nvcc was not found. Install the CUDA toolkit, or `pip install 'cuda-toolkit[nvcc,cccl]'`."
        )
    parts = [
        subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout,
        importlib.metadata.version("nvidia-cutlass"),
        _RULE,
        os.environ.get("NVCC_PREPEND_FLAGS", ""),
        os.environ.get("NVCC_APPEND_FLAGS", ""),
        *(header.read_text() for header in sorted(CSRC.glob("*.cuh"))),
    ]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _key(kernel: Kernel) -> str:
    return hashlib.sha256((_toolchain_digest() + kernel.source).encode()).hexdigest()[:32] + ".kernel"


def _compile(kernels: list[Kernel], folder: Path) -> None:
    cutlass = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    (folder / "cutlass").symlink_to(str(cutlass))
    (folder / "csrc").symlink_to(CSRC)
    for kernel in kernels:
        (folder / f"{kernel.name}.cu").write_text(kernel.source)
    targets = (f"build {kernel.name}.cubin: nvcc {kernel.name}.cu\n" for kernel in kernels)
    (folder / "build.ninja").write_text(_RULE + "".join(targets))
    result = subprocess.run(
        [Path(ninja.BIN_DIR) / "ninja"],
        cwd=folder,
        env={**os.environ, "NVCC": str(find_nvcc())},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode:
        raise BuildError(f"encfuse could not compile its kernels:\n{result.stdout}")
    _log.debug("%s", result.stdout)
    for kernel in kernels:
        cache.publish(_key(kernel), folder / f"{kernel.name}.cubin")


def build(kernels: Iterable[Kernel]) -> None:
    """Put every kernel into the cache, compiling those that it lacks in parallel."""

    def missing(candidates: Iterable[Kernel]) -> list[Kernel]:
        return [kernel for kernel in candidates if cache.read(_key(kernel)) is None]

    if wanted := missing(set(kernels)):
        root = cache.writable_folder()
        with filelock.FileLock(root / "lock"), tempfile.TemporaryDirectory(dir=root) as folder:
            if wanted := missing(wanted):
                _compile(wanted, Path(folder))


def cubin(kernel: Kernel) -> bytes:
    build([kernel])
    if (code := cache.read(_key(kernel))) is None:
        raise BuildError(f"{kernel.name} vanished from {cache.writable_folder()} after it was built")
    return code
