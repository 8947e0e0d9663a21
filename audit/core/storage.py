"""Where dpaudit keeps work between commands, and how it writes a file without risk to the old."""

import errno
import hashlib
import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_dir

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


def cache_folder(purpose: str) -> Path:
    """A folder that only this user can read, under DPAUDIT_CACHE or the user's cache.

    Raises `OSError` where another user could put files in it, or put another folder in its place.
    """
    place = os.environ.get("DPAUDIT_CACHE") or user_cache_dir("dpaudit", appauthor=False)
    root = Path(place).expanduser().resolve()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder := root / purpose).mkdir(mode=0o700, exist_ok=True)
    if os.name == "posix":
        if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, f"{folder} is a link, or another user's")
        folder.chmod(0o700)
        if exposed := next(filter(_others_can_change, folder.parents), None):
            raise PermissionError(errno.EACCES, f"other users can write to {exposed}")
    return folder


def is_own_file(path: Path) -> bool:
    """Whether this is a plain file that no other user can have written. A link is not."""
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
        return False
    return os.name != "posix" or (
        status.st_uid == os.geteuid() and not status.st_mode & _OTHERS_WRITE
    )


def _others_can_change(folder: Path) -> bool:
    import grp
    import pwd

    status, writers = folder.lstat(), _OTHERS_WRITE
    with suppress(KeyError):  # Many systems give each user a group of their own, and umask 002.
        if grp.getgrgid(status.st_gid).gr_name == pwd.getpwuid(os.geteuid()).pw_name:
            writers = stat.S_IWOTH
    # In a sticky folder, such as /tmp, nobody can rename what is another's.
    is_open = bool(status.st_mode & writers and not status.st_mode & stat.S_ISVTX)
    return is_open or status.st_uid not in (0, os.geteuid())


def write_atomically(path: Path, content: bytes) -> None:
    """After any failure, `path` holds all of its old content or all of the new."""
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # A pipe or a device cannot be replaced.
        return
    path = path.resolve()
    draft = path.with_name(f".{secrets.token_hex(6)}.draft")
    try:
        with draft.open("xb") as stream:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def keep_report(text: str) -> Path | None:
    """Save a report's JSON in the cache, if that can be done."""
    with suppress(OSError, RuntimeError):
        file = cache_folder("reports") / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.json"
        write_atomically(file, text.encode())
        return file
    return None
