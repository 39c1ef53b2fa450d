import logging
import os
import re
import stat

import pytest
from samples import ALL, sample

from encfuse.ops import build, cache, copy_inputs
from encfuse.ops.kernel import Kernel, divisor

needs_nvcc = pytest.mark.skipif(build.find_nvcc() is None, reason="needs nvcc")
SMALL_KERNEL = copy_inputs.KERNEL


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "a cache; $HOME `id`"
    monkeypatch.setenv("ENCFUSE_CACHE_DIR", str(path))
    return path


@needs_nvcc
def test_every_template_compiles_to_registers_and_unbroken_pipelines(folder, monkeypatch, caplog):
    """One specialisation of each, and the largest tiles: an array that falls out of registers costs 20x."""
    kernels = {kernel for name in ALL for kernel in sample(name, "meta").kernels()} | {SMALL_KERNEL}
    chosen = {re.sub(r"\b\d{1,2}\b|Activation::\w+", "", k.type_name): k for k in sorted(kernels, key=str)}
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
def test_cache_serves_whole_entries_only(folder, monkeypatch):
    code = build.cubin(SMALL_KERNEL)
    assert code.startswith(b"\x7fELF")
    (entry,) = folder.glob("*.kernel")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert len(build.cubin(SMALL_KERNEL)) == len(code)
    monkeypatch.setattr(build, "_compile", lambda *_: pytest.fail("a cached kernel was compiled again"))
    assert build.cubin(SMALL_KERNEL).startswith(b"\x7fELF")


@needs_nvcc
def test_compilers_words_are_in_the_error(folder):
    with pytest.raises(build.BuildError, match="NoSuchKernel"):
        build.build([Kernel(SMALL_KERNEL.header, "NoSuchKernel", SMALL_KERNEL.params)])
    assert not [path for path in folder.iterdir() if path.name != "lock"]


def test_folder_that_others_can_write_is_not_read(folder):
    cubin = cache.writable_folder() / "built"
    cubin.write_bytes(b"code")
    cache.publish("key", cubin)
    assert cache.read("key") == b"code"
    folder.chmod(folder.stat().st_mode | stat.S_IWOTH)
    with pytest.warns(UserWarning, match="ENCFUSE_CACHE_DIR"):
        assert cache.read("key") is None
    assert cache.writable_folder() != folder and os.access(cache.writable_folder(), os.W_OK)


@pytest.mark.parametrize("value", [1, 2, 3, 7, 257, 65535, 2**30 + 1, 2**31 - 1])
def test_divisor_is_exact(value):
    magic = divisor(value)
    last_multiple = (2**31 - 1) // value * value
    for n in (0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1):
        assert n * magic.multiplier >> magic.shift == n // value
