"""The stamp that lets `--resume` recognize an output, in any file format.

A stamp is the ASCII text `lidarseg-stamp:COMMAND:RESUME_HASH:CHECKSUM`, stored uncompressed in the output's metadata.
The resume hash covers everything that the output depends on. The checksum is the CRC-32 of the whole file, computed
with zeros in its own position, so it shows whether anything has modified the file since.
"""

import hashlib
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from lidarseg.core.errors import FileError, LidarsegError, attach_file_context
from lidarseg.core.version import __version__
from lidarseg.io.formats import LAS_SUFFIXES
from lidarseg.io.las.reader import LasFile

RESUME_HASH_LENGTH = 20
UNSEALED_CHECKSUM = "00000000"
STAMP_PATTERN = re.compile(rb"lidarseg-stamp:([a-z ]{1,40}):([0-9a-f]{20}):([0-9a-f]{8})")
MAX_STAMP_BYTES = 100
READ_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class _StoredStamp:
    command: str
    resume_hash: str
    checksum: str
    checksum_offset: int  # bytes from the start of the file


def create_stamp(command: str, dependencies: Any) -> str:
    """Return the unsealed stamp of an output of `command`. `dependencies` is JSON data of all that affects it."""
    serialized = json.dumps([__version__, dependencies], default=str)
    resume_hash = hashlib.sha256(serialized.encode()).hexdigest()[:RESUME_HASH_LENGTH]
    return f"lidarseg-stamp:{command}:{resume_hash}:{UNSEALED_CHECKSUM}"


def seal_output(stream: IO[bytes]) -> None:
    """Write the checksum into the stamp of a complete file. `stream` must be readable, writable and seekable."""
    stored = _find_stamp(stream)
    if stored:
        checksum = _compute_checksum(stream, stored.checksum_offset)
        stream.seek(stored.checksum_offset)
        stream.write(checksum.encode())
        stream.flush()


def is_output_current(path: Path, stamp: str, overwrite: bool) -> bool:
    """Return whether the existing file `path` can be kept as the output with this `stamp`; if not, it may be replaced.

    Raises:
        FileError: The file can be neither kept nor, without `overwrite`, replaced: `stamp`'s command did not write
            it, or it has been modified since.
    """
    _, command, resume_hash, _ = stamp.split(":")
    with attach_file_context(path), path.open("rb") as stream:
        stored = _find_stamp(stream)
        is_unmodified = stored is not None and stored.checksum == _compute_checksum(stream, stored.checksum_offset)
    if stored is None:
        cause = f"exists, and has no stamp of lidarseg {command}"
    elif stored.command != command:
        cause = f"was written by lidarseg {stored.command}, not by {command}"
    elif is_unmodified:
        return stored.resume_hash == resume_hash
    elif stored.resume_hash == resume_hash and not overwrite and _is_readable_cloud(path):
        return True  # the user has edited a result that is up to date
    else:
        cause = f"was modified after lidarseg {command} wrote it"
    if overwrite:
        return False
    raise FileError(path, f"{cause}; add --overwrite to replace it")


def _is_readable_cloud(path: Path) -> bool:
    if path.suffix.lower() not in LAS_SUFFIXES:
        return False
    try:
        LasFile(path)
    except LidarsegError:
        return False
    return True


def _find_stamp(stream: IO[bytes]) -> _StoredStamp | None:
    """Return the first stamp in the file."""
    block_offset = 0
    while True:
        stream.seek(block_offset)
        block = stream.read(READ_BLOCK_BYTES + MAX_STAMP_BYTES)
        if not block:
            return None
        if match := STAMP_PATTERN.search(block):
            command, resume_hash, checksum = (group.decode() for group in match.groups())
            return _StoredStamp(command, resume_hash, checksum, block_offset + match.start(3))
        block_offset += READ_BLOCK_BYTES


def _compute_checksum(stream: IO[bytes], checksum_offset: int) -> str:
    stream.seek(0)
    checksum = 0
    while (remaining_bytes := checksum_offset - stream.tell()) > 0:
        checksum = zlib.crc32(stream.read(min(remaining_bytes, READ_BLOCK_BYTES)), checksum)
    checksum = zlib.crc32(UNSEALED_CHECKSUM.encode(), checksum)
    stream.seek(checksum_offset + len(UNSEALED_CHECKSUM))
    while block := stream.read(READ_BLOCK_BYTES):
        checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
