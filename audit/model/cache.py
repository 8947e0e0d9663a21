"""Keeps shadow models' outputs on disk, as plain arrays under a key of code, data and seed."""

import io
import os
import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dpaudit.audit.core.storage import write_atomically

_MOST_BYTES = 2 * 2**30
# The folder may hold the user's own files too.
_ENTRY = re.compile(r"shadow-[0-9a-f]{32}-\d+-\d+\.npz")


class ShadowCache:
    """The entries of one audit. A cache that cannot be read or written only costs time."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self._key = folder, key
        self.problem: str | None = None

    def get(self, pairs: range, shape: tuple[int, ...]) -> NDArray[Any] | None:
        """The saved outputs of these pairs of shadows, unless they are missing or damaged."""
        path = self._path(pairs)
        try:
            # Reading a member whole checks its CRC.
            with zipfile.ZipFile(path) as archive:
                content = archive.read(f"{path.stem}.npy")
            outputs: NDArray[Any] = np.load(io.BytesIO(content), allow_pickle=False)
        except Exception:
            return None
        with suppress(OSError):
            os.utime(path)
        return outputs if outputs.shape == shape else None

    def put(self, pairs: range, outputs: NDArray[Any]) -> None:
        path, content = self._path(pairs), io.BytesIO()
        np.savez(content, **{path.stem: outputs})  # type: ignore[arg-type]
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(mode=0o600)  # The new content takes the mode of the old.
            write_atomically(path, content.getvalue())
        except OSError as error:
            self.problem = error.strerror or str(error)

    def prune(self) -> None:
        """Delete the entries that were used longest ago, down to the size limit."""
        with suppress(OSError):
            entries = [(p.stat(), p) for p in self.folder.iterdir() if _ENTRY.fullmatch(p.name)]
            total = 0
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                total += status.st_size
                if total > _MOST_BYTES:
                    path.unlink()

    def _path(self, pairs: range) -> Path:
        return self.folder / f"shadow-{self._key[:32]}-{pairs.start}-{pairs.stop}.npz"
