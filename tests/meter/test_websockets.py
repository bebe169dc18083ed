"""The meter reads no WebSocket, so one that goes to a model must leave a gap."""

import asyncio
import threading

import openai
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from spanledger.instrumentation import BudgetExceeded, model_call


@pytest.fixture(scope="module")
def url():
    def refuse_some(connection, request):
        return connection.respond(429, "") if "refused" in request.path else None

    with serve(list, "127.0.0.1", 0, process_request=refuse_some) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


def sdk(url, kind=openai.OpenAI):
    return kind(api_key="none", base_url=f"{url}/v1".replace("ws", "http", 1), websocket_base_url=f"{url}/v1")


def open_and_close(connecting):
    with connecting:
        pass


async def talk_async(url):
    async with sdk(url, openai.AsyncOpenAI).realtime.connect(model="gpt-realtime"):
        pass


def write_down_an_answer():
    with model_call("gpt-5-mini", provider="openai") as call:
        call.usage(input_tokens=100, output_tokens=10, cached_input_tokens=0)


GEMINI_LIVE = "/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent"
TO_A_MODEL = {
    "realtime": lambda url: open_and_close(sdk(url).realtime.connect(model="gpt-realtime")),
    "realtime, async": lambda url: asyncio.run(talk_async(url)),
    "responses": lambda url: open_and_close(sdk(url).responses.connect()),
    "Gemini Live": lambda url: open_and_close(connect(url + GEMINI_LIVE)),
}


@pytest.mark.parametrize("way", TO_A_MODEL)
def test_a_websocket_to_a_model_is_a_gap(way, url, recording):
    with recording() as seen:
        write_down_an_answer()
        TO_A_MODEL[way](url)
    assert (seen.calls, seen.flags) == ((1, 0), {"unread_usage": 1})
    assert "WebSocket" in seen.summary.advice[0].message


def test_it_is_no_gap_where_the_application_records_its_answers(url, recording):
    with recording() as seen, sdk(url).realtime.connect(model="gpt-realtime"):
        write_down_an_answer()
    assert (seen.calls, seen.flags) == ((1, 0), {})


def test_a_refusal_and_other_services_are_no_gap(url, recording):
    with recording() as seen:
        for path in (
            "/chat",
            "/v1/realtime?project=shop",
            "/realtime/v1/websocket",
            "/v1/responses",
            "/v1/live/sessions",
            "/v1/realtime?call_id=7",
        ):
            open_and_close(connect(url + path))
        with pytest.raises(InvalidStatus):
            open_and_close(connect(f"{url}/v1/realtime?model=refused"))
    assert (seen.calls, seen.flags) == ((0, 0), {})


@pytest.mark.parametrize("way", TO_A_MODEL)
def test_a_budget_that_is_used_up_opens_none(way, url, recording):
    with recording(max_tokens=100) as seen:
        write_down_an_answer()
        with pytest.raises(BudgetExceeded):
            TO_A_MODEL[way](url)
    assert (seen.calls, seen.flags) == ((1, 0), {})
