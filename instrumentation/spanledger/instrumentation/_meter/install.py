"""Turning the meter on. A library is patched when the application imports it, so that start-up pays for none."""

import atexit
from collections.abc import Callable
from types import ModuleType

from spanledger.instrumentation._meter import (
    aiohttp_clients,
    grpc_clients,
    httpx_clients,
    litellm_native,
    urllib3_clients,
    websocket_clients,
)
from spanledger.instrumentation._meter.attempt import abandon_all
from spanledger.instrumentation._meter.batches import forget_statuses
from spanledger.instrumentation._meter.held_sizes import forget_last_calls
from spanledger.instrumentation._requests.exchange import forget_exchanges
from spanledger.instrumentation._scopes.pairing import forget_requests
from spanledger.instrumentation._shared import patches
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger.pricing.addresses import seller_of

_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "httpx": httpx_clients.patch,
    "httpx2": httpx_clients.patch,
    "aiohttp": aiohttp_clients.patch,
    "urllib3": urllib3_clients.patch,
    "grpc._channel": grpc_clients.patch,
    "grpc.aio._call": grpc_clients.patch_async,
    "websockets.sync.client": websocket_clients.patch,
    "websockets.asyncio.client": websocket_clients.patch,
    "litellm.rust_bridge.runtime": litellm_native.patch,
}


def turn_on_meter() -> None:
    seller_of("localhost", "/")  # loads the price table, so that no request waits for that
    runtime.meter = True
    forget_statuses()  # the spans may now go to another ledger
    for module, patch in _PATCHES.items():
        patches.on_import(module, patch)
    # Exit handlers run last to first, and this one must come before the provider's.
    atexit.unregister(abandon_all)
    atexit.register(abandon_all)


def turn_off_meter() -> None:
    """Stop metering. The patches then pass every request through, until `shutdown()` takes them off."""
    runtime.meter = False
    abandon_all()
    forget_requests()
    forget_exchanges()
    forget_last_calls()
