"""Replaces a folder's checkpoint so that, wherever that stops, the folder never loads as a mix of two."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ex_kernels.transformers.checkpoint.files import ADDITIONS, INDEX, SCHEME_FILES

_CONFIG = "config.json"
_OUTDATED = ("model.safetensors", "model-*-of-*.safetensors", INDEX, ADDITIONS, *SCHEME_FILES)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder to write in. The older checkpoint stays whole until all of the new one is on the disk.

    No reader takes a folder without config.json, so that file goes first and comes last. If the few renamings in
    between are interrupted, the rest of the new checkpoint is left in the hidden folder.
    """
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    files = None
    try:
        yield staging
        files = sorted(staging.iterdir(), key=lambda path: path.name == _CONFIG)
        for path in files:
            _flush(path)
        (folder / _CONFIG).unlink(missing_ok=True)
    except BaseException:
        if files is None or (folder / _CONFIG).exists():
            shutil.rmtree(staging)
        raise
    _flush(folder)
    for path in [path for pattern in _OUTDATED for path in folder.glob(pattern)]:
        path.unlink()
    for path in files:
        _flush(folder)
        path.replace(folder / path.name)
    staging.rmdir()
