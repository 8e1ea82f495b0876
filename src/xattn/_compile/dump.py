"""``XATTN_DUMP_DIR``: a folder that gets the IR and code of each kernel that a process makes."""

import os
from collections.abc import Callable
from pathlib import Path


def dump(name: str, make_files: Callable[[], dict[str, str]]) -> None:
    """Write a kernel's files into a folder of this name. They are made only if they are wanted."""
    chosen = os.environ.get("XATTN_DUMP_DIR")
    if not chosen:
        return
    folder, files = Path(chosen).expanduser() / name.replace(" ", "_"), make_files()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (folder / file).write_text(text, encoding="utf-8")
    except OSError as error:
        raise OSError(f"XATTN_DUMP_DIR names a folder that cannot be written: {error}") from error
