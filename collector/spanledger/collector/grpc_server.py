"""OTLP/gRPC, straight on HTTP/2.

grpcio's server is no use here: it cannot read zstd or snappy, and it keeps every unfinished message in memory.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from spanledger.collector.grpc_call import RESPONSE_HEADERS, SUCCESS, ExportCall, NoToken, status_of
from spanledger.collector.receiver import Receiver
from spanledger.collector.uploads import READ_DEADLINE_S, too_slow
from spanledger.ledger.errors import LedgerError, StoreBusy, StoreUnavailable

logger = logging.getLogger("spanledger")

WINDOW_BYTES = 8 * 2**20  # costs no memory, since data goes to its upload at once
FRAME_BYTES = 256 * 1024
_STOP_CHECK_S = 0.05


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


class _Connection(asyncio.Protocol):
    def __init__(self, server: GrpcServer) -> None:
        self._server, self._loop = server, asyncio.get_running_loop()
        self._h2 = H2Connection(H2Configuration(client_side=False, header_encoding="latin-1"))
        self._arriving: dict[int, tuple[ExportCall, asyncio.TimerHandle]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    @property
    def is_busy(self) -> bool:
        return bool(self._arriving or self._answering)

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._server.connections.add(self)
        self._unless_used = self._loop.call_later(READ_DEADLINE_S, self.close)
        self._h2.initiate_connection()
        self._h2.update_settings(
            {SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES, SettingCodes.MAX_FRAME_SIZE: FRAME_BYTES}
        )
        # h2 applies a new frame size only after the read that acknowledges it, which may hold such frames already.
        self._h2.max_inbound_frame_size = FRAME_BYTES
        self._h2.increment_flow_control_window(WINDOW_BYTES)
        self._flush()

    def connection_lost(self, _: Exception | None) -> None:
        self._server.connections.discard(self)
        self._unless_used.cancel()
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
            raise NoToken
        if self._server.stopping:
            raise StoreBusy("The server is stopping. Send this again.")
        self._unless_used.cancel()
        call = ExportCall(self._server.receiver, headers)
        self._arriving[stream] = call, self._loop.call_later(READ_DEADLINE_S, self._refuse, stream, too_slow())

    def _take(self, stream: int) -> ExportCall:
        call, deadline = self._arriving.pop(stream)
        deadline.cancel()
        return call

    def _abandon(self, stream: int) -> None:
        if stream in self._arriving:
            self._take(stream).close()

    async def _answer(self, stream: int, call: ExportCall) -> None:
        try:
            message = await call.answer()
        except LedgerError as error:
            self._refuse(stream, error)
        except Exception:
            logger.exception("Could not take a gRPC request")
            self._refuse(stream, StoreUnavailable("The server failed on this request. Its log names the cause."))
        else:
            with suppress(H2Error):  # the sender has given up, and will send it again
                self._h2.send_headers(stream, RESPONSE_HEADERS)
                self._h2.send_data(stream, message)
                self._h2.send_headers(stream, SUCCESS, end_stream=True)
            self._flush()
        finally:
            call.close()

    def _refuse(self, stream: int, error: LedgerError) -> None:
        self._abandon(stream)
        with suppress(H2Error):
            self._h2.send_headers(stream, RESPONSE_HEADERS + status_of(error), end_stream=True)
            self._h2.reset_stream(stream, ErrorCodes.NO_ERROR)  # tells one that is still sending to stop
        self._flush()

    def _flush(self) -> None:
        if (data := self._h2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)
