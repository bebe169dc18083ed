"""OTLP/HTTP: `POST /v1/traces`."""

import asyncio
import gzip
import io
import json
import zlib

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.rpc.status_pb2 import Status
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from spanledger.collector.errors import TooLarge, Undecodable
from spanledger.collector.otlp_json import decode_json, parse_json
from spanledger.collector.otlp_protobuf import decode_protobuf
from spanledger.collector.receiver import RETRY_AFTER_S, Receiver
from spanledger.ledger.errors import StoreBusy, StoreUnavailable
from spanledger.ledger.spans import SpanData
from spanledger.ledger.text import storable

PATH = "/v1/traces"
PROTOBUF, JSON = "application/x-protobuf", "application/json"
REQUESTS_BUFFERED = 2  # bodies in memory take this many times the size limit at most


def otlp_route(receiver: Receiver) -> Route:
    limit, buffered = receiver.max_request_bytes, 0

    async def export(request: Request) -> Response:
        nonlocal buffered
        kind, encoding = _media_type(request), request.headers.get("content-encoding", "").strip().lower()
        if request.method != "POST":
            return refusal(request, 405, "Send spans with POST.", {"Allow": "POST"})
        if kind not in (PROTOBUF, JSON):
            return refusal(request, 415, f"Content-Type must be {PROTOBUF} or {JSON}.")
        if encoding not in ("", "identity", "gzip", "deflate"):
            return refusal(request, 415, "Content-Encoding must be gzip or deflate, or absent.")
        body = io.BytesIO()

        def decode() -> list[SpanData]:
            plain = _decompressed(body.getvalue(), encoding, limit)
            return decode_protobuf(plain) if kind == PROTOBUF else decode_json(parse_json(plain or b"{}"))

        try:
            if int(request.headers.get("content-length", 0)) > limit:
                raise TooLarge(limit)
            async for chunk in request.stream():
                buffered += body.write(chunk)
                if body.tell() > limit:
                    raise TooLarge(limit)
                if buffered > REQUESTS_BUFFERED * limit:
                    raise StoreBusy("Too many large requests are under way. Send this again.")
            return _reply(request, 200, await asyncio.to_thread(receiver.export, decode))
        except TooLarge as error:
            return refusal(request, 413, str(error))
        except (Undecodable, ClientDisconnect) as error:
            return refusal(request, 400, str(error))
        except StoreUnavailable as error:
            return refusal(request, 503, str(error), {"Retry-After": str(RETRY_AFTER_S)})
        finally:
            buffered -= body.tell()

    return Route(PATH, export, methods=["POST", "GET", "PUT", "PATCH", "DELETE"], include_in_schema=False)


def refusal(request: Request, status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return _reply(request, status, Status(message=storable(message)), headers)


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _reply(request: Request, status: int, message: Message, headers: dict[str, str] | None = None) -> Response:
    if _media_type(request) == PROTOBUF:
        return Response(message.SerializeToString(), status, headers, PROTOBUF)
    return Response(json.dumps(MessageToDict(message)), status, headers, JSON)


def _decompressed(body: bytes, encoding: str, limit: int) -> bytes:
    try:
        if encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
        elif encoding == "deflate" and body:
            inflater = zlib.decompressobj()
            body = inflater.decompress(body, limit + 1)
            if len(body) <= limit and not inflater.eof:
                raise EOFError("it ends early")
    except (OSError, EOFError, zlib.error) as error:
        raise Undecodable(f"The {encoding} body is truncated or damaged: {error}") from None
    if len(body) > limit:
        raise TooLarge(limit)
    return body
