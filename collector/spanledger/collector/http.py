"""OTLP/HTTP: `POST /v1/traces` and `POST /v1/logs`."""

import asyncio
import json
from contextlib import closing
from functools import partial

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from spanledger.collector.bodies import ENCODINGS, READ_DEADLINE_S, Upload, decompressed, too_slow
from spanledger.collector.limits import TooLarge, Undecodable
from spanledger.collector.otlp_json import parse_json
from spanledger.collector.receiver import RETRY_AFTER_S, Receiver
from spanledger.collector.signals import SIGNALS, Signal
from spanledger.ledger.errors import StoreUnavailable
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import storable

_PROTOBUF, _JSON = "application/x-protobuf", "application/json"


def otlp_routes(receiver: Receiver) -> list[Route]:
    limit = receiver.max_request_bytes

    async def export(signal: Signal, request: Request) -> Response:
        kind = _media_type(request)
        encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
        if request.method != "POST":
            return refusal(request, 405, f"Send {signal.items} with POST.", {"Allow": "POST"})
        if kind not in (_PROTOBUF, _JSON):
            return refusal(request, 415, f"Content-Type must be {_PROTOBUF} or {_JSON}.")
        if encoding not in ENCODINGS:
            return refusal(request, 415, f"Content-Encoding must be absent or one of {', '.join(ENCODINGS)}.")

        def decode() -> list[SpanData]:
            plain = decompressed(upload.read(), encoding, limit)
            if kind == _PROTOBUF:
                return signal.from_protobuf(plain, limit)
            return signal.from_json(parse_json(plain or b"{}", limit), limit)

        try:
            with closing(Upload(receiver.upload_quota)) as upload:
                await _receive(request, upload)
                return _reply(request, 200, await receiver.export_in_turn(decode, signal))
        except TooLarge as error:
            return refusal(request, 413, str(error))
        except (Undecodable, ClientDisconnect) as error:
            return refusal(request, 400, str(error))
        except StoreUnavailable as error:
            return refusal(request, 503, str(error), {"Retry-After": str(RETRY_AFTER_S)})

    methods = ["POST", "GET", "PUT", "PATCH", "DELETE"]
    # Python's exporter takes a redirect for success, and drops its batch. So a path with a slash is served too.
    paths = [(signal, signal.path + end) for signal in SIGNALS for end in ("", "/")]
    return [Route(path, partial(export, signal), methods=methods, include_in_schema=False) for signal, path in paths]


def refusal(request: Request, status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return _reply(request, status, Status(message=storable(message)), headers)


async def _receive(request: Request, upload: Upload) -> None:
    upload.expect(int(request.headers.get("content-length", 0)))
    try:
        async with asyncio.timeout(READ_DEADLINE_S):
            async for chunk in request.stream():
                upload.add(chunk)
    except TimeoutError:
        raise too_slow() from None


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _reply(request: Request, status: int, message: Message, headers: dict[str, str] | None = None) -> Response:
    if _media_type(request) == _PROTOBUF:
        return Response(message.SerializeToString(), status, headers, _PROTOBUF)
    return Response(json.dumps(MessageToDict(message)), status, headers, _JSON)
