"""A call's tier, its region and a gateway's cache hit, under whichever keys its producer gives them."""

import re

from spanledger.ledger.dialects.signs.vocabulary import is_ai, words_of
from spanledger.ledger.dialects.values import flag
from spanledger.ledger.facts import ModelCallFact
from spanledger.ledger.spans import Attributes
from spanledger.ledger.text import label

_TERM = re.compile(
    r"(?:^| )(service tier|traffic type|speed|inference geo|(?<=request )batch|is batch"
    r"|(?<!prompt )cache (?:hit|status)|from cache|(?<=response )cached)$"
)
_OF_THE_APPLICATION = re.compile(r"\b(user|customer|tenant|account|org|organization|subscription|plan)\b")
_SELLERS_TIERS = re.compile(
    r"(on_demand_)?(default|standard|batch|flex|priority|scale|(ultra)?fast|reserved|offpeak)|provisioned_throughput"
)

TermKeys = tuple[tuple[str, str], ...]
"""Each key with the term that it names."""


def term_keys(spelt: dict[str, str]) -> TermKeys:
    """From each key's words. Those of the request come last, since the answer says what applied."""
    named = [(key, found[1]) for key, words in spelt.items() if (found := _TERM.search(words))]
    named = [(key, term) for key, term in named if not _OF_THE_APPLICATION.search(spelt[key])]
    return tuple(sorted(named, key=lambda pair: "request" in words_of(pair[0])))


def read_terms(call: ModelCallFact, attributes: Attributes, keys: TermKeys) -> None:
    for key, term in keys:
        value = str(attributes[key]).lower().rpartition(".")[2]  # an enum's member may come with its class
        if term == "inference geo":
            call.region = call.region or label(value)
        elif "cache" in term:
            call.may_be_replayed |= value in ("true", "hit")
        elif term == "speed":
            if value == "fast" and "claude" in f"{call.request_model} {call.response_model}":
                call.service_tier = "fast"
        elif term.endswith("batch"):
            if flag(value) and is_ai(key):
                call.service_tier = call.service_tier or "batch"
        elif _SELLERS_TIERS.fullmatch(value):
            call.service_tier = call.service_tier or value
