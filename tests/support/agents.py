"""Real LangChain clients and agents, pointed at the scripted provider."""

import pytest
from genai_prices import Usage as PricedUsage
from genai_prices import calc_price
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI

from tests.support.provider import Reply, ToolCall, Usage

QUESTION = {"messages": [{"role": "user", "content": "Is there any secret tea?"}]}


def stock(item: str) -> str:
    """How much of an item is in stock."""
    return f"12 of {item}"


def model_for(api, provider, **options):
    options = {"api_key": "none", "max_retries": 0, **options}
    if api == "openai":
        return ChatOpenAI(model="gpt-5-mini", base_url=f"{provider.url}/v1", **{"stream_usage": True, **options})
    if api == "anthropic":
        return ChatAnthropic(model="claude-sonnet-4-5", base_url=provider.url, **options)
    return ChatGoogleGenerativeAI(
        model="gemini-3-flash-preview", base_url=provider.url, **{**options, "max_retries": 1}
    )


def agent_for(provider, api="openai", tools=(stock,), **options):
    return create_agent(model_for(api, provider), list(tools), **options)


def conversation(api="openai", *, scale=1, when="", tools=1):
    """Two replies with every kind of token that the API bills."""
    written = 300 if api == "anthropic" else 0
    calls = tuple(ToolCall("stock", {"item": f"tea{n}"}) for n in range(tools))
    return [
        Reply("Let me look.", calls, Usage(1500 * scale, 60, 0, written, 32), when=when),
        Reply("There are twelve.", usage=Usage(1700 * scale, 90, 1024, written // 2, 64), when=when),
    ]


def assert_equals_bill(totals, provider):
    billed = provider.totals
    assert billed["model_calls"]
    assert {
        "model_calls": totals.llm_step_count,
        "input_tokens": totals.total_input_tokens,
        "output_tokens": totals.total_output_tokens,
        "cached_input_tokens": totals.cached_input_tokens or 0,
        "cache_write_tokens": totals.cache_write_tokens or 0,
        "reasoning_tokens": totals.reasoning_tokens or 0,
    } == billed
    assert totals.estimated_cost_usd == pytest.approx(sum(map(price_of, provider.bill)), abs=1e-8)


def price_of(charge):
    usage = PricedUsage(
        input_tokens=charge.usage.input_tokens,
        output_tokens=charge.usage.output_tokens,
        cache_read_tokens=charge.usage.cached_input_tokens,
        cache_write_tokens=charge.usage.cache_write_tokens,
    )
    return float(calc_price(usage, charge.model).total_price)
