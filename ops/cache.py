"""Compiled kernels on disk, found by a hash of all that went into them."""

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ROOM_FOR_A_BUILD = 32 * 2**20
_WORKSHOP = "encfuse-build-"

_stand_ins: dict[Path, "tempfile.TemporaryDirectory[str]"] = {}
_stand_ins_lock = threading.Lock()


def _configured_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "encfuse")
    folder = Path(os.environ.get("ENCFUSE_CACHE_DIR") or default)
    try:
        return folder.expanduser().absolute()
    except RuntimeError:  # a container's user may have no home
        return Path(os.devnull, folder)


def _is_private(status: os.stat_result) -> bool:
    """Whoever else can write an entry can run code on our GPU."""
    return status.st_uid in (0, os.getuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _unfit_because(folder: Path) -> str | None:
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        if not _is_private(folder.stat()):
            return "other users can write there"
        if not os.access(folder, os.W_OK):
            return "it is read-only"
        return "its disk is full" if shutil.disk_usage(folder).free < _ROOM_FOR_A_BUILD else None
    except OSError as error:
        return str(error.strerror)


def writable_folder() -> Path:
    """The cache, or else a folder that lasts as long as this process."""
    folder = _configured_folder()
    with _stand_ins_lock:
        if folder not in _stand_ins:
            if not (reason := _unfit_because(folder)):
                return folder
            _stand_ins[folder] = tempfile.TemporaryDirectory(prefix="encfuse-")
            warnings.warn(
                f"encfuse cannot keep kernels in {folder} ({reason}), so every process will build them anew. "
                "Set ENCFUSE_CACHE_DIR to a folder of your own.",
                stacklevel=1,
            )
        return Path(_stand_ins[folder].name)


def _read_from(folder: Path, key: str) -> bytes | None:
    try:
        if not _is_private(folder.stat()):
            return None
        with (folder / key).open("rb") as file:
            content = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    cubin, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == checksum else None


def read(key: str) -> bytes | None:
    """Return a whole entry, or nothing. A read-only cache, as in a container image, is still read."""
    stand_in = _stand_ins.get(folder := _configured_folder())
    return _read_from(folder, key) or (_read_from(Path(stand_in.name), key) if stand_in else None)


@contextlib.contextmanager
def workshop() -> Iterator[Path]:
    """An empty folder in the cache, for one builder at a time. The lock ends with its process."""
    root = writable_folder()
    with filelock.FileLock(root / "lock"):
        for abandoned in root.glob(f"{_WORKSHOP}*"):  # by a builder that was killed
            shutil.rmtree(abandoned, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_WORKSHOP, dir=root, ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def publish(key: str, cubin: Path) -> None:
    """Move a file from a workshop into its cache, by one rename."""
    checksum = hashlib.sha256(cubin.read_bytes()).digest()
    with cubin.open("ab") as file:
        file.write(checksum)
    cubin.chmod(0o644)
    cubin.replace(cubin.parent.parent / key)
