"""For each gap and caveat, what it means and what the user can do."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from spanledger.ledger.models import Advice

MODELS_NAMED = 5

_MESSAGES = {
    "calls_without_usage": (
        "Answered model calls reported no token counts, or only a part. For streams, set stream_usage=True (LangChain)"
        ' or stream_options={"include_usage": True} (OpenAI). ADK 1 and Vercel AI 5 need content capture on, and'
        " google-genai needs automatic function calling off."
    ),
    "unpriced_calls": "Calls used a model with no known price.",
    "open_tasks": (
        "Tasks have not ended, so they may spend more. Wait for them, or check whether their process was killed."
    ),
    "open_runs": "The run began and has not ended. Wait for it, or check whether its process was killed.",
    "cut_off_calls": (
        "Model calls were cut off by a cancel, a timeout or a lost connection, and may have been billed in full."
        " Check the provider's bill, and raise the timeout if this recurs."
    ),
    "dropped_spans": (
        "Spans were dropped because the database was unavailable for too long or they were unusable."
        " The log of the agent or of the server names the cause."
    ),
    "calls_without_parent": (
        "Calls hang from a span that never arrived, so others may be lost too. Export every span of a trace,"
        " unsampled, and flush before the process exits."
    ),
    "unaccounted_tokens": (
        "An agent's span declares this many tokens beyond the calls beneath it. Instrument all its model clients,"
        " and check that no span is sampled or filtered out."
    ),
    "subagents_without_calls": (
        "Sub-agents reported tokens only in status frames, which have no split and no price, so they are in no total."
        " Send their spans under the delegating tool's span."
    ),
    "calls_without_cache_detail": (
        "The producer cannot report a cache figure that the price depends on, so those tokens are priced as plain"
        " input. Use instrument() or a producer that reports cache reads and writes."
    ),
    "calls_priced_by_name": (
        "A price was found by the model's name alone, and your host may charge otherwise."
        " Set gen_ai.provider.name, or give the model's rates in a price file."
    ),
}


def advice_for(totals: Mapping[str, Any], unpriced_models: Iterable[str | None] = ()) -> list[Advice]:
    messages = {**_MESSAGES, "unpriced_calls": _MESSAGES["unpriced_calls"] + _price_file_lines(unpriced_models)}
    return [
        Advice.model_validate({"kind": kind, "name": name, "count": count, "message": messages[name]})
        for kind in ("gap", "caveat")
        for name, count in totals[f"{kind}s"].items()
        if count
    ]


def _price_file_lines(models: Iterable[str | None]) -> str:
    names = sorted({model for model in models if model})[:MODELS_NAMED]
    if not names:
        return " Set gen_ai.request.model on their spans."
    tables = "".join(
        f"\n[models.{json.dumps(name, ensure_ascii=False)}]\ninput_mtok = <dollars>\noutput_mtok = <dollars>"
        for name in names
    )
    return f" Add its rates per million tokens to a price file, then run `spanledger rebuild --prices FILE`:{tables}"
