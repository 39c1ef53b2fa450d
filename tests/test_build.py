import logging
import re

import pytest
import torch
from models import check, compiled
from samples import ALL, sample
from serving import FAMILIES, batch_for, encoder

from encfuse.ops import build, copies, driver
from encfuse.ops.kernel import Kernel, divisor

needs_nvcc = pytest.mark.skipif(build.find_nvcc() is None, reason="needs nvcc")
SMALL_KERNEL = copies.KERNEL


@needs_nvcc
def test_every_template_compiles_to_registers_and_unbroken_pipelines(
    cache_folder, new_toolchain, monkeypatch, caplog
):
    """One specialisation of each, and the largest tiles: an array that falls out of registers costs 20x."""
    kernels = {kernel for name in ALL for kernel in sample(name, "meta").kernels()} | {SMALL_KERNEL}
    chosen = {
        re.sub(r"\b\d{1,2}\b|\d+(?=, \d+, \w+>)|Activation::\w+", "", k.type_name): k
        for k in sorted(kernels, key=str)
    }
    roots = {kernel.header for kernel in chosen.values()}
    assert roots >= {
        header.name for header in build.CSRC.glob("*.cuh") if "void run(const Params" in header.read_text()
    }

    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-Xptxas -v")
    with caplog.at_level(logging.DEBUG, "encfuse"):
        build.build(chosen.values())
    frames = [int(size) for size in re.findall(r"(\d+) bytes stack frame", caplog.text)]
    assert len(frames) >= len(chosen) and max(frames) <= 160
    assert "warning" not in caplog.text and "Performance Loss" not in caplog.text


@needs_nvcc
def test_compilers_words_are_in_the_error(cache_folder):
    with pytest.raises(build.BuildError, match="NoSuchKernel"):
        build.build([Kernel(SMALL_KERNEL.header, "NoSuchKernel", SMALL_KERNEL.params)])
    assert not [path for path in cache_folder.iterdir() if path.name != "lock"]


@needs_nvcc
def test_output_that_a_full_disk_has_cut_short_is_recognised(cache_folder):
    cubin = build.cubin(SMALL_KERNEL)
    assert cubin.startswith(b"\x7fELF") and build._is_whole(cubin)
    assert not any(build._is_whole(cubin[:size]) for size in range(len(cubin)))


def without_nvcc(monkeypatch):
    monkeypatch.setattr(build, "find_nvcc", lambda: None)
    return "nvcc was not found.*pip install"


def without_host_compiler(monkeypatch):
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", "-ccbin=no-such-g++")
    return r"no-such-g\+\+.*install a g\+\+"


def with_an_older_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (8, 0))
    return "need a Hopper GPU"


LACKS = [without_nvcc, pytest.param(without_host_compiler, marks=needs_nvcc), with_an_older_gpu]


@pytest.mark.parametrize("lack", LACKS)
def test_one_warning_says_what_is_lacking(lack, new_toolchain, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "card")
    with pytest.warns(UserWarning, match=lack(monkeypatch)) as caught:
        assert not any(driver.has_kernels(torch.device("cuda", 0)) for _ in range(3))
    assert len(caught) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_right_results_without_a_compiler(family, new_toolchain, monkeypatch, launched):
    model = encoder(family, "cuda")
    with pytest.warns(UserWarning, match=without_nvcc(monkeypatch)) as caught:
        check(compiled(model), model, **batch_for(family, "cuda"))
    assert not launched and sum("encfuse" in str(warning.message) for warning in caught) == 1


@needs_nvcc
def test_build_without_a_host_compiler_says_so(cache_folder, new_toolchain, monkeypatch):
    with pytest.raises(build.BuildError, match=without_host_compiler(monkeypatch)):
        build.build([SMALL_KERNEL])


@pytest.mark.parametrize("value", [1, 2, 3, 7, 257, 65535, 2**30 + 1, 2**31 - 1])
def test_divisor_is_exact(value):
    magic = divisor(value)
    last_multiple = (2**31 - 1) // value * value
    for n in (0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1):
        assert n * magic.multiplier >> magic.shift == n // value
