"""Where dpaudit keeps work between commands, and how it writes a file without risk to the old."""

import os
import secrets
from pathlib import Path


def cache_folder(purpose: str) -> Path:
    """A folder that only this user can read, under DPAUDIT_CACHE or the user's cache."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = Path(os.environ.get("DPAUDIT_CACHE") or shared / "dpaudit", purpose).absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    """After any failure, `path` holds all of its old content or all of the new."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # A pipe or a device cannot be replaced.
        return
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(6)}.draft")
    try:
        with draft.open("xb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
