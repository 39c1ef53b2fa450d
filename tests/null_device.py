"""A CUDA device that runs nothing, on which all of the host's work can be tested without a GPU."""

import ctypes
import re
import subprocess
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from encfuse.ops import build

_HEADERS = "#include <cuda.h>\n#include <cuda_runtime_api.h>\n#include <cublas_api.h>\n"
_LIBRARY = "libcuda.so.1"


def environment(folder):
    """Builds the device in this folder, and returns the variables that make a process see it."""
    includes = [f"-I{find_nvidia_header_directory(name)}" for name in ("cudart", "cublas", "nvcc")]
    preprocess = ["gcc", "-E", "-DCUBLASAPI=", *includes, "-"]
    declared = subprocess.check_output(preprocess, input=_HEADERS, text=True)
    names = {*re.findall(r"\b(cu(?:da|blas)?[A-Z]\w+)\(", declared), "__cudaGetKernel", "__cudaLaunchKernel"}
    stubs = (f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names)
    (folder / "rest.c").write_text("".join(stubs))
    sources = [Path(__file__).with_suffix(".cpp"), "-xc", "rest.c"]
    flags = ["-std=c++20", "-shared", "-fPIC", f"-Wl,-soname,{_LIBRARY}"]
    subprocess.run(["g++", *flags, *includes, *sources, "-o", _LIBRARY], cwd=folder, check=True)
    return {
        "LD_PRELOAD": str(folder / _LIBRARY),
        "TRITON_LIBCUDA_PATH": str(folder),
        # What is tuned and linked here must not reach a real card.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def skip_nvcc():
    """In that process. The device needs only a kernel's name."""
    build.build, build.cubin = lambda _: None, lambda _: bytes(64)


def kernels_of(function):
    """The names of the kernels that the function asks the driver to run, those in graphs included."""
    take = ctypes.CDLL(_LIBRARY).null_device_take_journal
    take.restype = ctypes.c_char_p
    take()
    function()
    return take().decode().split()
