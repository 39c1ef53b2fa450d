"""Compiled kernels on disk, found by a hash of all that went into them."""

import functools
import hashlib
import os
import stat
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _configured_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "encfuse")
    return Path(os.environ.get("ENCFUSE_CACHE_DIR") or default).expanduser().absolute()


def _is_trusted(folder: Path) -> bool:
    """Whoever can write to the folder can run code on our GPU."""
    try:
        status = folder.stat()
    except OSError:
        return False
    return status.st_uid in (0, os.getuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _temporary_folder(instead_of: Path) -> "tempfile.TemporaryDirectory[str]":
    warnings.warn(
        f"encfuse cannot keep kernels in {instead_of}: it must be writable by you and by nobody else. They "
        "will be rebuilt by every process. Set ENCFUSE_CACHE_DIR to a private folder.",
        stacklevel=1,
    )
    return tempfile.TemporaryDirectory(prefix="encfuse-")


def writable_folder() -> Path:
    folder = _configured_folder()
    with suppress(OSError):
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
    if _is_trusted(folder) and os.access(folder, os.W_OK):
        return folder
    return Path(_temporary_folder(folder).name)


def _read_from(folder: Path, key: str) -> bytes | None:
    try:
        content = (folder / key).read_bytes() if _is_trusted(folder) else b""
    except OSError:
        return None
    cubin, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == checksum else None


def read(key: str) -> bytes | None:
    """Return a whole entry, or nothing. A read-only cache, as in a container image, is still read."""
    return _read_from(_configured_folder(), key) or _read_from(writable_folder(), key)


def publish(key: str, cubin: Path) -> None:
    """Move a file from below `writable_folder()` into the cache, by one rename."""
    checksum = hashlib.sha256(cubin.read_bytes()).digest()
    with cubin.open("ab") as file:
        file.write(checksum)
    cubin.chmod(0o644)
    cubin.replace(writable_folder() / key)
