"""Hashes files of weights, and remembers the result for as long as they stay untouched."""

import contextlib
import hashlib
import re
import time
from pathlib import Path

from lwt_engine.shared.progress import Progress

MIN_REMEMBERED_BYTES = 256 << 20
SETTLING_SECONDS = 3.0
"""Some file systems round their times, and would not show a second write this soon after one."""
_CHUNK_BYTES = 1 << 20


def digest_of(paths: list[Path], suffix: bytes) -> str:
    """SHA-256 of the files' bytes and then `suffix`."""
    stats = [path.stat() for path in paths]
    size = sum(stat.st_size for stat in stats)
    is_settled = all(time.time() - stat.st_ctime > SETTLING_SECONDS for stat in stats)
    if size < MIN_REMEMBERED_BYTES or not is_settled:
        return _hash(paths, suffix, size)
    try:
        note = _note_for(paths, suffix)
    except RuntimeError:  # This user has no home.
        return _hash(paths, suffix, size)
    with contextlib.suppress(OSError, UnicodeError):
        if re.fullmatch("[0-9a-f]{64}", remembered := note.read_text()):
            return remembered
    digest = _hash(paths, suffix, size)
    # Where nothing can be written, each start hashes.
    with contextlib.suppress(OSError):
        if note == _note_for(paths, suffix):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest


def _note_for(paths: list[Path], suffix: bytes) -> Path:
    """Any write moves a file's ctime, which, unlike its mtime, no copying tool can put back."""
    stats = [(path.resolve(), path.stat()) for path in paths]
    files = [(str(path), s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats]
    name = hashlib.sha256(ascii(files).encode() + suffix).hexdigest()
    return Path("~/.cache/lwt/fingerprints", name).expanduser()


def _hash(paths: list[Path], suffix: bytes, size: int) -> str:
    digest, progress = hashlib.sha256(), Progress("Fingerprinting the weights", size)
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
                progress.advance(len(chunk))
    digest.update(suffix)
    return digest.hexdigest()
