"""Compile kernels with ninja and nvcc."""

import functools
import hashlib
import importlib.metadata
import logging
import os
import shutil
import struct
import subprocess
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import ninja
from cuda.pathfinder import find_nvidia_binary_utility
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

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
INSTALL_NVCC = "pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl]'"
_NO_NVCC = f"nvcc was not found; install the CUDA toolkit, or `{INSTALL_NVCC}`"
_QUIET_SECONDS = 3


class BuildError(RuntimeError):
    pass


@functools.cache
def find_nvcc() -> str | None:
    found: str | None = find_nvidia_binary_utility("nvcc")
    return found or shutil.which("nvcc")


def _run(*command: str | Path, **settings: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", **settings
    )


@functools.cache
def missing_compiler() -> str | None:
    """Why no kernel can be built here, and what to install. None if they can."""
    if (nvcc := find_nvcc()) is None:
        return _NO_NVCC
    trial = _run(nvcc, "-E", "-x", "cu", os.devnull, "-o", os.devnull)
    if trial.returncode:
        words = " ".join(trial.stdout.split())[:300]
        return f"{nvcc} does not work ({words}); install a g++ that it supports, or name one in NVCC_CCBIN"
    return None


@functools.cache
def _toolchain_digest() -> str:
    nvcc = find_nvcc()
    if nvcc is None:
        raise BuildError(_NO_NVCC)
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


def _is_whole(cubin: bytes) -> bool:
    """nvcc reports success when a full disk has cut its output short. An ELF file ends with these tables."""
    if len(cubin) < 64:
        return False
    segments_at, sections_at, segment_bytes, segments, section_bytes, sections = struct.unpack_from(
        "<32xQQ6xHHHH", cubin
    )
    return bool(
        max(segments_at + segments * segment_bytes, sections_at + sections * section_bytes) <= len(cubin)
    )


def _run_ninja(folder: Path, kernel_count: int) -> subprocess.CompletedProcess[str]:
    environment = {**os.environ, "NVCC": str(find_nvcc())}
    bar = tqdm(desc="encfuse: building kernels", total=kernel_count, delay=_QUIET_SECONDS, miniters=0)
    with bar, ThreadPoolExecutor(1) as runner:
        running = runner.submit(_run, Path(ninja.BIN_DIR) / "ninja", cwd=folder, env=environment)
        while not running.done():
            wait([running], timeout=0.5)
            bar.update(len(list(folder.glob("*.cubin"))) - bar.n)
    return running.result()


def _compile(kernels: list[Kernel], folder: Path) -> None:
    cutlass = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    (folder / "cutlass").symlink_to(str(cutlass))
    (folder / "csrc").symlink_to(CSRC)
    for kernel in kernels:
        (folder / f"{kernel.name}.cu").write_text(kernel.source)
    targets = (f"build {kernel.name}.cubin: nvcc {kernel.name}.cu\n" for kernel in kernels)
    (folder / "build.ninja").write_text(_RULE + "".join(targets))
    result = _run_ninja(folder, len(kernels))
    if result.returncode:
        raise BuildError(f"encfuse could not compile its kernels in {folder.parent}:\n{result.stdout}")
    _log.debug("%s", result.stdout)
    for kernel in kernels:
        if not _is_whole((output := folder / f"{kernel.name}.cubin").read_bytes()):
            raise OSError(f"nvcc wrote only part of {output.name}")
        cache.publish(_key(kernel), output)


def build(kernels: Iterable[Kernel]) -> None:
    """Put every kernel into the cache, compiling those that it lacks in parallel."""

    def missing(candidates: Iterable[Kernel]) -> list[Kernel]:
        return [kernel for kernel in candidates if cache.read(_key(kernel)) is None]

    if not (wanted := missing(set(kernels))):
        return
    if reason := missing_compiler():
        raise BuildError(f"encfuse cannot compile its kernels: {reason}")
    try:
        with cache.workshop() as folder:
            if wanted := missing(wanted):
                _compile(wanted, folder)
    except OSError as error:
        raise BuildError(
            f"encfuse could not write its kernels: {error}. If the disk is full, make room, or set "
            "ENCFUSE_CACHE_DIR to a folder on another."
        ) from error


def cubin(kernel: Kernel) -> bytes:
    build([kernel])
    if (code := cache.read(_key(kernel))) is None:
        raise BuildError(f"{kernel.name} vanished from {cache.writable_folder()} after it was built")
    return code
