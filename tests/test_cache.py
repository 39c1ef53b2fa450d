"""The kernel cache in trouble. A script stands in for nvcc, so that a test decides how a build goes."""

import multiprocessing
import os
import re
import resource
import shutil
import signal
import stat
import struct
import time

import pytest
import torch

from encfuse.ops import build, cache, copies

KERNEL = copies.KERNEL
# An ELF header that places a table of one 64-byte entry after itself, and that table.
CUBIN = struct.pack("<4s28xQQ6xHHHH2x", b"\x7fELF", 0, 64, 0, 0, 64, 1) + bytes(range(64))
_NVCC = """\
#!/bin/sh
here=$(dirname "$0")
[ "$1" = --version ] && exec cat "$here/version"
[ "$1" = -E ] && exit
for output; do :; done
head -c 100 "$here/cubin" > "$output"
echo >> "$here/runs"
sleep "$(cat "$here/seconds")"
cat "$here/cubin" > "$output"
"""

pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "error:encfuse")


class Nvcc:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.set(nvcc=_NVCC, version="1", seconds="0", runs="")
        (folder / "nvcc").chmod(0o755)
        (folder / "cubin").write_bytes(CUBIN)

    def set(self, **files):
        for name, content in files.items():
            (self.folder / name).write_text(content)

    @property
    def runs(self):
        return (self.folder / "runs").stat().st_size


@pytest.fixture(autouse=True)
def nvcc(tmp_path, monkeypatch, cache_folder, new_toolchain):
    nvcc = Nvcc(tmp_path / "tool kit $1")
    monkeypatch.setattr(build, "find_nvcc", lambda: str(nvcc.folder / "nvcc"))
    return nvcc


def start(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    return process


def assert_succeed(*processes):
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == [0] * len(processes)


def fetch():
    assert build.cubin(KERNEL) == CUBIN


def contents(folder):
    return {path.name for path in folder.iterdir()} - {"lock"}


def test_eight_processes_build_once(nvcc, cache_folder):
    nvcc.set(seconds="1")
    assert_succeed(*[start(fetch) for _ in range(8)])
    assert nvcc.runs == 1 and contents(cache_folder) == {build._key(KERNEL)}


def test_build_killed_half_way(nvcc, cache_folder):
    nvcc.set(seconds="5")
    builder, deadline = start(fetch), time.monotonic() + 60
    while not nvcc.runs and time.monotonic() < deadline:
        time.sleep(0.02)
    builder.kill()  # its ninja lives on, as after the kernel's out-of-memory killer
    builder.join()
    assert builder.exitcode == -signal.SIGKILL and list(cache_folder.glob("*/*.cubin"))
    assert cache.read(build._key(KERNEL)) is None

    nvcc.set(seconds="0")
    assert_succeed(start(fetch))
    assert contents(cache_folder) == {build._key(KERNEL)}


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-40], lambda x: x[:70] + b"!" + x[71:]])
def test_damaged_entry_is_built_again(damage, nvcc, cache_folder):
    fetch()
    entry = cache_folder / build._key(KERNEL)
    entry.write_bytes(damage(entry.read_bytes()))
    fetch(), fetch()
    assert nvcc.runs == 2


def test_new_nvcc_builds_again_and_new_torch_need_not(nvcc, new_toolchain, monkeypatch):
    fetch()
    assert not [x for x in build.CSRC.glob("*.cuh") if re.search("#include.*(torch|ATen|c10)", x.read_text())]
    monkeypatch.setattr(torch, "__version__", "9.0")
    new_toolchain(), fetch()
    assert nvcc.runs == 1
    nvcc.set(version="2")
    new_toolchain(), fetch()
    assert nvcc.runs == 2


def assert_builds_elsewhere(nvcc, reason):
    before = nvcc.runs
    with pytest.warns(UserWarning, match=f"{reason}.*ENCFUSE_CACHE_DIR") as caught:
        fetch(), fetch()
    assert len(caught) == 1 and nvcc.runs == before + 1


def test_full_disk(nvcc, cache_folder, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_builds_elsewhere(nvcc, "its disk is full")
    assert not contents(cache_folder)


def test_disk_that_fills_under_nvcc(nvcc, cache_folder):
    (nvcc.folder / "cubin").write_bytes(CUBIN[:100])
    with pytest.raises(build.BuildError, match=r"only part of.*disk is full"):
        fetch()
    assert not contents(cache_folder)
    (nvcc.folder / "cubin").write_bytes(CUBIN)
    fetch()


def test_disk_that_takes_no_more_bytes(cache_folder):
    def fail_clearly():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(build.BuildError, match=r"File too large.*ENCFUSE_CACHE_DIR"):
            fetch()

    assert_succeed(start(fail_clearly))
    assert not contents(cache_folder)
    fetch()


def test_home_that_cannot_be_written(nvcc, monkeypatch):
    monkeypatch.delenv("ENCFUSE_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(nvcc.folder / "version"))  # a file, since root writes to any folder
    assert_builds_elsewhere(nvcc, "Not a directory")


def test_user_without_a_home(nvcc, monkeypatch):
    monkeypatch.setenv("ENCFUSE_CACHE_DIR", "~no-such-user/kernels")
    assert_builds_elsewhere(nvcc, "no-such-user")


def test_read_only_cache_is_read(nvcc, cache_folder, monkeypatch):
    fetch()
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, *rest: path != cache_folder and access(path, *rest))
    fetch()
    assert nvcc.runs == 1
    (cache_folder / build._key(KERNEL)).unlink()
    assert_builds_elsewhere(nvcc, "it is read-only")


@pytest.mark.parametrize("permission", [stat.S_IWGRP, stat.S_IWOTH])
def test_folder_that_others_can_write_is_not_read(permission, nvcc, cache_folder):
    fetch()
    cache_folder.chmod(0o755 | permission)
    assert_builds_elsewhere(nvcc, "other users can write there")


def test_entry_that_others_can_write_is_not_read(nvcc, cache_folder):
    fetch()
    (cache_folder / build._key(KERNEL)).chmod(0o666)
    fetch(), fetch()
    assert nvcc.runs == 2


def test_cache_is_private_whatever_the_umask(nvcc):
    assert_succeed(start(lambda: (os.umask(0), fetch())))
    fetch()
    assert nvcc.runs == 1


def test_only_a_long_build_shows_progress(nvcc, cache_folder, monkeypatch, capsys):
    monkeypatch.setattr(build, "_QUIET_SECONDS", 60)
    fetch()
    assert not capsys.readouterr().err
    shutil.rmtree(cache_folder)
    monkeypatch.setattr(build, "_QUIET_SECONDS", 0.1)
    nvcc.set(seconds="1")
    fetch()
    assert re.search(r"encfuse: building kernels.*1/1", capsys.readouterr().err)
