"""What a request in flight holds of its budgets."""

import time
from collections import OrderedDict
from contextlib import suppress

from msgspec.structs import replace

from spanledger.instrumentation._budgets.holds import AMPLE
from spanledger.instrumentation._meter.answered_calls import call_from_answer, call_from_request
from spanledger.instrumentation._meter.answers import AnswerBuilder
from spanledger.instrumentation._meter.endpoints import ModelRequest
from spanledger.instrumentation._requests.estimates import usage_to_hold
from spanledger.instrumentation._requests.parts import NO_JSON, RequestParts
from spanledger.instrumentation._shared.runtime import keep_latest, runtime
from spanledger.ledger.accounting.calls.billing import probable_spend
from spanledger.ledger.facts import ModelCallFact

_MAX_MODELS = 128

_last_calls: OrderedDict[tuple[object, ...], ModelCallFact] = OrderedDict()
"""The latest answered call to each model whose requests cannot be measured, as for pictures or over gRPC."""


def probable_size(request: ModelRequest) -> tuple[int, int]:
    """Its nano-dollars and its tokens. One that cannot be measured holds what the last did, and the first a lot."""
    if request.job:  # which no budget is charged for
        return 0, 0
    # Speech is billed by the request's text, so it needs no answer.
    call = call_from_answer(request, AnswerBuilder(), {}) if request.characters else _last_calls.get(_kind_of(request))
    with suppress(*NO_JSON):
        if request.fields and request.asks_one_model:
            asked = replace(call_from_request(request), service_tier=request.tier, region=request.region)
            call = replace(asked, usage=usage_to_hold(RequestParts(request.fields), asked))
    if call is None:
        return AMPLE
    spend = probable_spend(call, runtime.prices(), time.time_ns())
    return spend.cost_nanos + spend.stand_in_nanos, spend.tokens


def note_answered(request: ModelRequest, call: ModelCallFact) -> None:
    if not (request.fields and request.asks_one_model):
        keep_latest(_last_calls, _kind_of(request), call, _MAX_MODELS)


def forget_last_calls() -> None:
    _last_calls.clear()


def _kind_of(request: ModelRequest) -> tuple[object, ...]:
    return request.operation, request.provider, request.model
