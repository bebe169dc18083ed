"""OTLP/gRPC: a server for the `Export` of `TraceService` and of `LogsService`, written directly on HTTP/2.

grpcio's server is no use here: it cannot read zstd or snappy, and it keeps every unfinished message in memory.
"""

import asyncio
import base64
import logging
import socket
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from google.protobuf.any_pb2 import Any as AnyMessage
from google.protobuf.duration_pb2 import Duration
from google.rpc import code_pb2
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from spanledger.collector.bodies import ENCODINGS, READ_DEADLINE_S, Upload, decompressed, too_slow
from spanledger.collector.limits import TooLarge, Undecodable
from spanledger.collector.receiver import RETRY_AFTER_S, Receiver
from spanledger.collector.signals import SIGNALS
from spanledger.ledger.errors import BadInput, LedgerError, StoreBusy, StoreUnavailable
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import storable

logger = logging.getLogger("spanledger")

_SIGNALS = {signal.grpc_method: signal for signal in SIGNALS}

_WINDOW_BYTES = 8 * 2**20  # costs no memory, since data goes to its upload at once
_FRAME_BYTES = 256 * 1024
_STOP_CHECK_S = 0.05

_Headers = list[tuple[str, str]]

_RESPONSE_HEADERS = [
    (":status", "200"),
    ("content-type", "application/grpc"),
    ("grpc-accept-encoding", ",".join(ENCODINGS)),
]
_SUCCESS = [("grpc-status", str(code_pb2.OK))]

_PREFIX = struct.Struct(">?I")  # whether the message is compressed, and its length


class _NoToken(BadInput):
    def __init__(self) -> None:
        super().__init__("Send the token as `authorization: Bearer <token>`.")


class _Unsupported(BadInput):
    pass


_CODES: dict[type, int] = {
    _NoToken: code_pb2.UNAUTHENTICATED,
    _Unsupported: code_pb2.UNIMPLEMENTED,
    TooLarge: code_pb2.RESOURCE_EXHAUSTED,
    Undecodable: code_pb2.INVALID_ARGUMENT,
}


class GrpcServer:
    def __init__(self, receiver: Receiver, may_send: Callable[[str | None], bool]) -> None:
        """`may_send` judges the `authorization` header."""
        self.receiver, self.may_send = receiver, may_send
        self.connections: set[_Connection] = set()
        self.stopping = False

    async def start(self, listener: socket.socket) -> None:
        self._server = await asyncio.get_running_loop().create_server(lambda: _Connection(self), sock=listener)

    async def stop(self, drain_s: float) -> None:
        self.stopping = True
        self._server.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(drain_s):
                while any(connection.is_busy for connection in self.connections):
                    await asyncio.sleep(_STOP_CHECK_S)
        for connection in list(self.connections):
            connection.close()


class _ExportCall:
    """One gRPC call, from its headers through its one message to the answer. A LedgerError refuses the call."""

    def __init__(self, receiver: Receiver, headers: Mapping[str, str]) -> None:
        signal = _SIGNALS.get(headers.get(":path", ""))
        if signal is None or not headers.get("content-type", "").startswith("application/grpc"):
            raise _Unsupported("This server takes only OTLP's traces and logs.")
        self._signal, self._encoding = signal, headers.get("grpc-encoding", "identity")
        if self._encoding not in ENCODINGS:
            raise _Unsupported(f"grpc-encoding must be absent or one of {', '.join(ENCODINGS)}.")
        self._receiver, self._prefix, self._upload = receiver, b"", Upload(receiver.upload_quota)

    def add(self, data: bytes) -> None:
        if missing := _PREFIX.size - len(self._prefix):
            self._prefix, data = self._prefix + data[:missing], data[missing:]
            if len(self._prefix) == _PREFIX.size:
                self._upload.expect(_PREFIX.unpack(self._prefix)[1])
        self._upload.add(data)

    async def answer(self) -> bytes:
        if len(self._prefix) < _PREFIX.size or _PREFIX.unpack(self._prefix)[1] != self._upload.size:
            raise Undecodable("The call must hold one whole message.")
        response = (await self._receiver.export_in_turn(self._decode, self._signal)).SerializeToString()
        return _PREFIX.pack(False, len(response)) + response

    def _decode(self) -> list[SpanData]:
        limit = self._receiver.max_request_bytes
        encoding = self._encoding if _PREFIX.unpack(self._prefix)[0] else "identity"
        return self._signal.from_protobuf(decompressed(self._upload.read(), encoding, limit), limit)

    def close(self) -> None:
        self._upload.close()


class _Connection(asyncio.Protocol):
    """One HTTP/2 connection, each of whose streams is an `_ExportCall`."""

    def __init__(self, server: GrpcServer) -> None:
        self._server, self._loop = server, asyncio.get_running_loop()
        self._h2 = H2Connection(H2Configuration(client_side=False, header_encoding="latin-1"))
        self._arriving: dict[int, tuple[_ExportCall, asyncio.TimerHandle]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._arriving or self._answering)

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._server.connections.add(self)
        self._close_if_unused = self._loop.call_later(READ_DEADLINE_S, self.close)
        self._h2.initiate_connection()
        self._h2.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES, SettingCodes.MAX_FRAME_SIZE: _FRAME_BYTES}
        )
        # h2 applies a new frame size only after the read that acknowledges it, which may hold such frames already.
        self._h2.max_inbound_frame_size = _FRAME_BYTES
        self._h2.increment_flow_control_window(_WINDOW_BYTES)
        self._flush()

    def connection_lost(self, _: Exception | None) -> None:
        self._server.connections.discard(self)
        self._close_if_unused.cancel()
        for stream in list(self._arriving):
            self._abandon(stream)

    def pause_writing(self) -> None:
        self._transport.pause_reading()  # a sender that reads no answers gets no more of them

    def resume_writing(self) -> None:
        self._transport.resume_reading()

    def close(self) -> None:
        with suppress(H2Error):
            self._h2.close_connection()
        self._flush()
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        try:
            for event in self._h2.receive_data(data):
                self._handle(event)
        except H2Error:
            self.close()
        self._flush()

    def _handle(self, event: Any) -> None:
        try:
            match event:
                case events.DataReceived(stream_id=stream):
                    self._h2.acknowledge_received_data(event.flow_controlled_length, stream)
                    if stream in self._arriving:
                        self._arriving[stream][0].add(event.data)
                case events.RequestReceived(stream_id=stream):
                    self._begin(stream, {str(name): str(value) for name, value in event.headers})
                case events.StreamEnded(stream_id=stream) if stream in self._arriving:
                    task = self._loop.create_task(self._answer(stream, self._take(stream)))
                    self._answering.add(task)
                    task.add_done_callback(self._answering.discard)
                case events.StreamReset(stream_id=stream):
                    self._abandon(stream)
                case events.ConnectionTerminated():
                    self.close()
        except LedgerError as error:
            self._refuse(event.stream_id, error)

    def _begin(self, stream: int, headers: dict[str, str]) -> None:
        if not self._server.may_send(headers.get("authorization")):
            raise _NoToken
        if self._server.stopping:
            raise StoreBusy("The server is stopping. Send this again.")
        self._close_if_unused.cancel()
        call = _ExportCall(self._server.receiver, headers)
        self._arriving[stream] = call, self._loop.call_later(READ_DEADLINE_S, self._refuse, stream, too_slow())

    def _take(self, stream: int) -> _ExportCall:
        call, deadline = self._arriving.pop(stream)
        deadline.cancel()
        return call

    def _abandon(self, stream: int) -> None:
        if stream in self._arriving:
            self._take(stream).close()

    async def _answer(self, stream: int, call: _ExportCall) -> None:
        try:
            message = await call.answer()
        except LedgerError as error:
            self._refuse(stream, error)
        except Exception:
            logger.exception("Could not take a gRPC request")
            self._refuse(stream, StoreUnavailable("The server failed on this request. Its log names the cause."))
        else:
            with suppress(H2Error):  # the sender has given up, and will send it again
                self._h2.send_headers(stream, _RESPONSE_HEADERS)
                self._h2.send_data(stream, message)
                self._h2.send_headers(stream, _SUCCESS, end_stream=True)
            self._flush()
        finally:
            call.close()

    def _refuse(self, stream: int, error: LedgerError) -> None:
        self._abandon(stream)
        with suppress(H2Error):
            self._h2.send_headers(stream, _RESPONSE_HEADERS + _status_of(error), end_stream=True)
            self._h2.reset_stream(stream, ErrorCodes.NO_ERROR)  # tells a client that is still sending to stop
        self._flush()

    def _flush(self) -> None:
        if (data := self._h2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)


def _status_of(error: LedgerError) -> _Headers:
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), code_pb2.UNAVAILABLE)
    message = storable(str(error))
    status = [("grpc-status", str(code)), ("grpc-message", quote(message))]
    return status + _retry_later(message) if code == code_pb2.UNAVAILABLE else status


def _retry_later(message: str) -> _Headers:
    """The trailers that say when to retry: in the status details for the Collector, and apart for Python's exporter."""
    delay, packed = RetryInfo(retry_delay=Duration(seconds=RETRY_AFTER_S)), AnyMessage()
    packed.Pack(delay)
    status = Status(code=code_pb2.UNAVAILABLE, message=message, details=[packed])
    return [
        (name, base64.b64encode(value.SerializeToString()).decode().rstrip("="))
        for name, value in (("grpc-status-details-bin", status), ("google.rpc.retryinfo-bin", delay))
    ]
