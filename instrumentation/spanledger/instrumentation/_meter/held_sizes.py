"""What a request in flight holds of its budgets."""

import time
from contextlib import suppress

from msgspec.structs import replace

from spanledger.instrumentation._meter.answered_calls import call_from_request
from spanledger.instrumentation._meter.endpoints import ModelRequest
from spanledger.instrumentation._requests.estimates import usage_to_hold
from spanledger.instrumentation._requests.parts import NO_JSON, RequestParts
from spanledger.instrumentation._shared.runtime import runtime
from spanledger.ledger.accounting.calls.billing import probable_spend


def probable_size(request: ModelRequest) -> tuple[int, int]:
    """Its nano-dollars and its tokens. A request whose size nothing tells holds nothing."""
    with suppress(*NO_JSON):
        if request.fields and request.asks_one_model:
            call = call_from_request(request)
            usage = usage_to_hold(RequestParts(request.fields), call)
            asked = replace(call, usage=usage, service_tier=request.tier, region=request.region)
            spend = probable_spend(asked, runtime.prices(), time.time_ns())
            return spend.cost_nanos + spend.stand_in_nanos, spend.tokens
    return 0, 0
