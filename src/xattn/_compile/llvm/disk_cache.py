"""Keeps compiled kernels between runs. Whatever goes wrong here only costs a compilation.

A file is named for a hash of all that its code depends on, and starts with a hash of that name
and its contents. So a damaged or misplaced file is never loaded.
"""

import contextlib
import hashlib
import os
import stat
import sys
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size
_NO_CACHE = OSError, RuntimeError  # the latter if there is no home folder


def _folder() -> Path:
    if chosen := os.environ.get("XATTN_CACHE_DIR"):
        return Path(chosen).expanduser()
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get(variable) or usual).expanduser() / "xattn"


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """The file will be run, so nobody else may have been able to write it."""
    if sys.platform == "win32":
        return True  # `stat` knows no owner there. The default folder is the user's alone.
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def read(key: str) -> bytes | None:
    with contextlib.suppress(*_NO_CACHE):
        path = _folder() / f"{key}.kernel"
        if not path.is_file():  # opening a pipe would block
            return None
        with path.open("rb") as file:
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            digest = file.read(_DIGEST_BYTES)
            code = file.read()
        if digest == _digest(key, code):
            return code
    return None


def write(key: str, code: bytes) -> None:
    """A file appears whole or not at all, so processes need no lock."""
    with contextlib.suppress(*_NO_CACHE):
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=folder, suffix=".draft")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(draft, folder / f"{key}.kernel")
        finally:
            Path(draft).unlink(missing_ok=True)
