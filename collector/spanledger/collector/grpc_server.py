"""OTLP/gRPC: `TraceService/Export`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.any_pb2 import Any as AnyMessage
from google.protobuf.duration_pb2 import Duration
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from spanledger.collector.errors import Undecodable
from spanledger.collector.otlp_protobuf import decode_protobuf
from spanledger.collector.receiver import RETRY_AFTER_S, Receiver
from spanledger.ledger.errors import BadInput, StoreUnavailable

SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"
WORKERS = 4


def bind_grpc(receiver: Receiver, address: str, may_send: Callable[[str | None], bool]) -> tuple[grpc.Server, int]:
    """A server that is yet to be started, and its port. `may_send` judges the `authorization` header."""

    def export(body: bytes, context: grpc.ServicerContext) -> bytes:
        credentials = dict(context.invocation_metadata()).get("authorization")
        if not may_send(None if credentials is None else str(credentials)):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "Send the token as `authorization: Bearer <token>`.")
        try:
            return receiver.export(lambda: decode_protobuf(body)).SerializeToString()
        except Undecodable as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except StoreUnavailable as error:
            context.set_trailing_metadata(_retry_later(str(error)))
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    server = grpc.server(
        ThreadPoolExecutor(WORKERS, thread_name_prefix="spanledger-grpc"),
        handlers=[
            grpc.method_handlers_generic_handler(SERVICE, {"Export": grpc.unary_unary_rpc_method_handler(export)})
        ],
        # By default grpcio shares a port that is in use, and says nothing.
        options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", receiver.max_request_bytes)],
    )
    try:
        return server, server.add_insecure_port(address)
    except RuntimeError:
        raise BadInput(
            f"Cannot listen for gRPC on {address}: the port is in use. Choose another with --grpc-port."
        ) from None


def _retry_later(message: str) -> tuple[tuple[str, bytes], ...]:
    """The Collector reads the delay from the status details, and Python's exporter from a key of its own."""
    delay, packed = RetryInfo(retry_delay=Duration(seconds=RETRY_AFTER_S)), AnyMessage()
    packed.Pack(delay)
    status = Status(code=grpc.StatusCode.UNAVAILABLE.value[0], message=message, details=[packed])
    return ("grpc-status-details-bin", status.SerializeToString()), (
        "google.rpc.retryinfo-bin",
        delay.SerializeToString(),
    )
