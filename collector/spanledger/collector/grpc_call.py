"""One call of `TraceService/Export`, in gRPC's terms: its headers, its one message and its status."""

import base64
import struct
from collections.abc import Mapping
from urllib.parse import quote

from google.protobuf.any_pb2 import Any as AnyMessage
from google.protobuf.duration_pb2 import Duration
from google.rpc import code_pb2
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from spanledger.collector.compression import ENCODINGS, decompressed
from spanledger.collector.errors import TooLarge, Undecodable
from spanledger.collector.otlp_protobuf import decode_protobuf
from spanledger.collector.receiver import RETRY_AFTER_S, Receiver
from spanledger.collector.uploads import Upload
from spanledger.ledger.errors import BadInput, LedgerError
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import storable

METHOD = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"

Headers = list[tuple[str, str]]

RESPONSE_HEADERS = [
    (":status", "200"),
    ("content-type", "application/grpc"),
    ("grpc-accept-encoding", ",".join(ENCODINGS)),
]
SUCCESS = [("grpc-status", str(code_pb2.OK))]

_PREFIX = struct.Struct(">?I")  # whether the message is compressed, and its length


class NoToken(BadInput):
    def __init__(self) -> None:
        super().__init__("Send the token as `authorization: Bearer <token>`.")


class Unsupported(BadInput):
    pass


_CODES: dict[type, int] = {
    NoToken: code_pb2.UNAUTHENTICATED,
    Unsupported: code_pb2.UNIMPLEMENTED,
    TooLarge: code_pb2.RESOURCE_EXHAUSTED,
    Undecodable: code_pb2.INVALID_ARGUMENT,
}


class ExportCall:
    """Each step raises a LedgerError to refuse the call."""

    def __init__(self, receiver: Receiver, headers: Mapping[str, str]) -> None:
        if headers.get(":path") != METHOD or not headers.get("content-type", "").startswith("application/grpc"):
            raise Unsupported("This server takes traces only, through OTLP's TraceService/Export.")
        self._encoding = headers.get("grpc-encoding", "identity")
        if self._encoding not in ENCODINGS:
            raise Unsupported(f"grpc-encoding must be absent or one of {', '.join(ENCODINGS)}.")
        self._receiver, self._prefix, self._upload = receiver, b"", Upload(receiver.spool)

    def add(self, data: bytes) -> None:
        if missing := _PREFIX.size - len(self._prefix):
            self._prefix, data = self._prefix + data[:missing], data[missing:]
            if len(self._prefix) == _PREFIX.size:
                self._upload.expect(_PREFIX.unpack(self._prefix)[1])
        self._upload.add(data)

    async def answer(self) -> bytes:
        if len(self._prefix) < _PREFIX.size or _PREFIX.unpack(self._prefix)[1] != self._upload.size:
            raise Undecodable("The call must hold one whole message.")
        response = (await self._receiver.export_in_turn(self._decode)).SerializeToString()
        return _PREFIX.pack(False, len(response)) + response

    def _decode(self) -> list[SpanData]:
        limit = self._receiver.max_request_bytes
        encoding = self._encoding if _PREFIX.unpack(self._prefix)[0] else "identity"
        return decode_protobuf(decompressed(self._upload.read(), encoding, limit), limit)

    def close(self) -> None:
        self._upload.close()


def status_of(error: LedgerError) -> Headers:
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), code_pb2.UNAVAILABLE)
    message = storable(str(error))
    status = [("grpc-status", str(code)), ("grpc-message", quote(message))]
    return status + _retry_later(message) if code == code_pb2.UNAVAILABLE else status


def _retry_later(message: str) -> Headers:
    """The Collector reads the delay from the status details, and Python's exporter from a key of its own."""
    delay, packed = RetryInfo(retry_delay=Duration(seconds=RETRY_AFTER_S)), AnyMessage()
    packed.Pack(delay)
    status = Status(code=code_pb2.UNAVAILABLE, message=message, details=[packed])
    return [
        (name, base64.b64encode(value.SerializeToString()).decode().rstrip("="))
        for name, value in (("grpc-status-details-bin", status), ("google.rpc.retryinfo-bin", delay))
    ]
