"""Request bodies: holding one while it arrives, and decompressing it within the size limit.

A large body waits on disk, so that a sender who stalls holds no memory. Every compression that the Collector can be set
to send is read.
"""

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

READ_DEADLINE_S = 30.0  # as long as the Collector waits for an answer
IN_MEMORY_BYTES = 256 * 1024
REQUESTS_ON_DISK = 16  # all bodies together take this many times the size limit at most
_MEMORY_WEIGHT = 8  # a byte that the disk has refused counts this many times

_SNAPPY_FRAME = b"\xff\x06\x00\x00sNaPpY"
_BUFFER_FULL = ("failed to write whole buffer", "is smaller than required")  # cramjam has one error type for everything


class UploadQuota:
    """The bytes that all uploads may hold together. Only the event loop's thread changes it."""

    def __init__(self, max_request_bytes: int) -> None:
        self.max_request_bytes, self.free = max_request_bytes, REQUESTS_ON_DISK * max_request_bytes


class Upload:
    """One request's body, in memory while it is small and then in a temporary file."""

    def __init__(self, quota: UploadQuota) -> None:
        self._quota, self._reserved = quota, 0
        self._file: FileIO | None = None
        self._unwritten = bytearray()
        self.size = 0

    def expect(self, size: int) -> None:
        """Raise TooLarge if a body of this size is over the limit."""
        if size > self._quota.max_request_bytes:
            raise too_many_bytes(self._quota.max_request_bytes)

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self.expect(self.size)
        self._unwritten += chunk
        if self.size > IN_MEMORY_BYTES:
            with suppress(OSError):  # the temporary folder may be full or read-only
                self._file = self._file or TemporaryFile(buffering=0)  # noqa: SIM115
                del self._unwritten[: self._file.write(self._unwritten)]
            self._reserve(self.size + len(self._unwritten) * (_MEMORY_WEIGHT - 1))
            if self._quota.free < 0:
                raise StoreBusy("Too many large requests are under way. Send this again.")

    def read(self) -> bytes:
        if self._file is None:
            return bytes(self._unwritten)
        self._file.seek(0)
        return self._file.readall() + bytes(self._unwritten)

    def close(self) -> None:
        self._reserve(0)
        self._unwritten.clear()
        if self._file:
            self._file.close()

    def _reserve(self, size: int) -> None:
        self._quota.free += self._reserved - size
        self._reserved = size


def decompressed(body: bytes, encoding: str, limit: int) -> bytes:
    if encoding == "identity" or not body:
        return body
    with mmap.mmap(-1, limit + 1) as buffer:  # takes memory only as it is filled
        try:
            size = _DECOMPRESS_INTO[encoding](body, buffer)
        except (cramjam.DecompressionError, zlib.error) as error:
            if any(sign in str(error) for sign in _BUFFER_FULL):
                raise too_many_bytes(limit) from None
            raise Undecodable(f"The {encoding} body is truncated or damaged: {error}") from None
        if size > limit:
            raise too_many_bytes(limit)
        return buffer[:size]


def too_slow() -> StoreBusy:
    """The error for a body that missed its deadline. It is retryable, since the Collector discards a batch on a 408."""
    return StoreBusy(f"The request did not arrive in full within {READ_DEADLINE_S:g} seconds. Send it again.")


def _snappy(body: bytes, buffer: mmap.mmap) -> int:
    """Read either form of snappy: blocks over HTTP, and frames over gRPC and from older Collectors."""
    framed = body.startswith(_SNAPPY_FRAME)
    return (cramjam.snappy.decompress_into if framed else cramjam.snappy.decompress_raw_into)(body, buffer)


def _zlib(body: bytes, buffer: mmap.mmap) -> int:
    """Use the standard library's zlib, since cramjam would ignore whatever follows the first stream."""
    inflater = zlib.decompressobj()
    size = buffer.write(inflater.decompress(body, len(buffer)))
    if size < len(buffer) and (not inflater.eof or inflater.unused_data):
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
