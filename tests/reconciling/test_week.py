"""A week of traffic through the real SDKs, held against the scripted provider's bill in every format."""

import random
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import anthropic
import openai
import time_machine

from spanledger.instrumentation import run, task
from spanledger.ledger.store import PruneSelection
from tests.support.agents import QUESTION, agent_for
from tests.support.billing.bill import Request, Requests, days_from
from tests.support.billing.formats import all_formats
from tests.support.billing.recorded import HAIKU, MINI, ROUTED, SMALL, SONNET, START, span_of
from tests.support.provider import Reply, ToolCall, Usage

WEEK = days_from(START.date(), 7)
SUNDAY = 6
DOUBLED = {"openai": SMALL, "anthropic": HAIKU, "openrouter": ROUTED}
REMOVED = {"openai": MINI, "anthropic": SONNET, "openrouter": ROUTED}


def jobs_of(provider):
    """For each model: its seller, how many requests its job makes, and the job."""
    gpt = openai.OpenAI(base_url=f"{provider.url}/v1", api_key="none")
    claude = anthropic.Anthropic(base_url=provider.url, api_key="none")
    # The scripted provider is this client's proxy, so the address only names the seller.
    proxied = openai.DefaultHttpxClient(proxy=provider.url, trust_env=False)
    router = openai.OpenAI(base_url="http://openrouter.ai/api/v1", api_key="none", http_client=proxied)
    agent = agent_for(provider)
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return {
        MINI: ("openai", 2, lambda: agent.invoke(QUESTION)),
        SMALL: ("openai", 1, lambda: list(gpt.chat.completions.create(model="gpt-4.1-mini", **streamed, **QUESTION))),
        SONNET: ("anthropic", 1, lambda: claude.messages.create(model=SONNET, max_tokens=9000, **QUESTION)),
        HAIKU: (
            "anthropic",
            1,
            lambda: list(claude.messages.create(model="claude-haiku-4-5", max_tokens=9000, stream=True, **QUESTION)),
        ),
        ROUTED: ("openrouter", 1, lambda: router.chat.completions.create(model=ROUTED, **QUESTION)),
    }


def run_the_week(provider):
    """Each model's job runs once a day, and not on Sunday. The SDK is refused now and then, and tries again."""
    jobs, numbers, bill = jobs_of(provider), random.Random(7), Requests()
    for day in range(SUNDAY):
        for (model, (seller, requests, job)), hour in zip(jobs.items(), (0, 7, 12, 18, 23), strict=True):
            provider.add(*[Reply(status=429)] * (model == SONNET and day % 2))
            for left in reversed(range(requests)):
                read, written = numbers.randrange(40_000), numbers.randrange(20_000) * (seller == "anthropic")
                usage = Usage(numbers.randrange(120_000, 190_000), numbers.randrange(5000, 9000), read, written, 500)
                provider.add(Reply("Twelve.", (ToolCall("stock", {"item": "tea"}),) * left, usage))
            when = START + timedelta(days=day, hours=hour, minutes=1)
            with time_machine.travel(when), run(f"{model}-{day}"), task():
                job()
            bill += [Request(when, seller, one.model, one.usage, one.response_id) for one in provider.bill[len(bill) :]]
    return bill


def test_every_format_agrees_and_each_fault_is_named_by_day_model_and_cause(provider, tracing, ledger, store, send):
    bill = run_the_week(provider)
    assert (tracing.flush(), len(bill), len(provider.unbilled)) == (True, 36, 3)
    for name, export in all_formats(bill, WEEK).items():
        found, charged = ledger.reconcile(export.files, tolerance=0), bill.of(seller=export.seller)
        assert (found.agrees, len(found.days), found.accounted_pct) == (True, 6, 100), name
        assert found.ledger_usd == float(charged.usd()), name

    for model in REMOVED.values():
        store.prune(PruneSelection(f"{model}-1"))
    # A gateway records Wednesday's calls once more, in traces and under ids of its own.
    again = [one for one in bill.of(day=WEEK[2]) if one.model in DOUBLED.values()]
    send(*(span_of(replace(one, id=None, when=one.when + timedelta(minutes=5))) for one in again), run="gateway")
    discounted = Requests(replace(one, share=Decimal("0.8")) if one.day >= WEEK[4] else one for one in bill)

    for name, export in all_formats(discounted, WEEK).items():
        found = ledger.reconcile(export.files)
        expected = {
            (WEEK[1], REMOVED[export.seller]): "calls_missing",
            (WEEK[2], DOUBLED[export.seller]): "calls_extra" if export.has_usage else "price_differs",
            **{
                (one.day, one.model): "price_differs"
                for one in discounted.of(seller=export.seller)
                if one.share < 1 and export.has_costs
            },
        }
        if not export.by_model:
            expected = {(day, None): verdict for (day, _), verdict in expected.items()}
        differing = [row for row in found.rows if row.verdict != "match"]
        models = {"Claude Sonnet 4.5": SONNET, "anthropic/claude-4.5-haiku-20251001": ROUTED}  # the export's names
        assert {(row.day, models.get(row.model, row.model)): row.verdict for row in differing} == expected, name
        # These few dollars prove nothing once they are rounded to cents, as the Console's are.
        is_proof = export.has_usage and export.by_model and name != "Anthropic both CSVs"
        discounts = {row.implied_discount_pct for row in differing if row.day >= WEEK[4]}
        assert discounts <= {20 if is_proof else None}, name
