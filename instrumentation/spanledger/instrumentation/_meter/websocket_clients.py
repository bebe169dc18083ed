"""The websockets library, which carries realtime sessions. Their messages are not read, so each leaves a gap."""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import iscoroutinefunction
from types import ModuleType
from typing import Any

from spanledger.instrumentation._meter.endpoints import header_reader, model_connection
from spanledger.instrumentation._meter.sending import begin_attempt
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.faults import contain_faults
from spanledger.instrumentation._shared.runtime import runtime


def patch(client: ModuleType) -> None:
    connection = client.ClientConnection
    patches.wrap(
        (connection, "handshake"),
        patches.wrapper_within(_connecting, is_async=iscoroutinefunction(getattr(connection, "handshake", None))),
        without_it="a WebSocket to a model leaves no gap, and budgets do not stop it",
    )


@contextmanager
def _connecting(connection: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    request = None
    with contain_faults("reading a request"):
        uri = connection.protocol.uri
        header = header_reader(args[0] if args else kwargs.get("additional_headers"))
        request = model_connection(uri.host, uri.port, uri.resource_name, header) if runtime.meter else None
    attempt = begin_attempt(request) if request else None
    try:
        yield
    except BaseException:
        if attempt:
            attempt.withdraw()
        raise
    if attempt:
        attempt.responded(101)
