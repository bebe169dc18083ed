"""Request bodies on their way in. A large one waits on disk, so that a sender who stalls holds no memory."""

import mmap
import zlib
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from tempfile import TemporaryFile
from typing import Any

import cramjam

from spanledger.collector.limits import Undecodable, too_many_bytes
from spanledger.ledger.errors import StoreBusy

# JOINED Request bodies on their way in. A large one waits on disk, so that a sender who stalls holds no memory.


READ_DEADLINE_S = 30.0  # as long as the Collector waits for an answer
IN_MEMORY_BYTES = 256 * 1024
REQUESTS_ON_DISK = 16  # all bodies together take this many times the size limit at most
MEMORY_WEIGHT = 8  # a byte that the disk has refused counts this many times


def too_slow() -> StoreBusy:
    """Retryable, since the Collector discards a batch on a 408."""
    return StoreBusy(f"The request did not arrive in full within {READ_DEADLINE_S:g} seconds. Send it again.")


class Spool:
    """The room that all uploads share. Only the event loop's thread changes it."""

    def __init__(self, max_request_bytes: int) -> None:
        self.max_request_bytes, self.free = max_request_bytes, REQUESTS_ON_DISK * max_request_bytes


class Upload:
    def __init__(self, spool: Spool) -> None:
        self._spool, self._taken = spool, 0
        self._file: FileIO | None = None
        self._unwritten = bytearray()
        self.size = 0

    def expect(self, size: int) -> None:
        if size > self._spool.max_request_bytes:
            raise too_many_bytes(self._spool.max_request_bytes)

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self.expect(self.size)
        self._unwritten += chunk
        if self.size > IN_MEMORY_BYTES:
            with suppress(OSError):  # the temporary folder may be full or read-only
                self._file = self._file or TemporaryFile(buffering=0)  # noqa: SIM115
                del self._unwritten[: self._file.write(self._unwritten)]
            self._take(self.size + len(self._unwritten) * (MEMORY_WEIGHT - 1))
            if self._spool.free < 0:
                raise StoreBusy("Too many large requests are under way. Send this again.")

    def read(self) -> bytes:
        if self._file is None:
            return bytes(self._unwritten)
        self._file.seek(0)
        return self._file.readall() + bytes(self._unwritten)

    def close(self) -> None:
        self._take(0)
        self._unwritten.clear()
        if self._file:
            self._file.close()

    def _take(self, room: int) -> None:
        self._spool.free += self._taken - room
        self._taken = room


# JOINED Every compression that the Collector can be set to send.


_SNAPPY_FRAME = b"\xff\x06\x00\x00sNaPpY"
_NO_ROOM = ("failed to write whole buffer", "is smaller than required")  # cramjam has one error type for everything


def _snappy(body: bytes, room: mmap.mmap) -> int:
    """The name means blocks over HTTP, but frames over gRPC and from older Collectors."""
    framed = body.startswith(_SNAPPY_FRAME)
    return (cramjam.snappy.decompress_into if framed else cramjam.snappy.decompress_raw_into)(body, room)


def _zlib(body: bytes, room: mmap.mmap) -> int:
    """cramjam would pass over whatever follows the first stream."""
    inflater = zlib.decompressobj()
    size = room.write(inflater.decompress(body, len(room)))
    if size < len(room) and (not inflater.eof or inflater.unused_data):
        raise zlib.error("it goes on after its end" if inflater.eof else "it ends early")
    return size


_DECOMPRESS_INTO: dict[str, Callable[[bytes, Any], int]] = {
    "gzip": cramjam.gzip.decompress_into,
    "deflate": _zlib,
    "zlib": _zlib,
    "zstd": cramjam.zstd.decompress_into,
    "snappy": _snappy,
    "x-snappy-framed": _snappy,
    "lz4": cramjam.lz4.decompress_into,
}
ENCODINGS = ("identity", *_DECOMPRESS_INTO)


def decompressed(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding == "identity" or not body:
        return body
    with mmap.mmap(-1, limit + 1) as room:  # takes memory only as it is filled
        try:
            size = _DECOMPRESS_INTO[encoding](body, room)
        except (cramjam.DecompressionError, zlib.error) as error:
            if any(sign in str(error) for sign in _NO_ROOM):
                raise too_many_bytes(limit) from None
            raise Undecodable(f"The {encoding} body is truncated or damaged: {error}") from None
        if size > limit:
            raise too_many_bytes(limit)
        return room[:size]
