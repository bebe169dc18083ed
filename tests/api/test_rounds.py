"""Live rounds, with a real client against a real server."""

import json
import socket
from urllib.parse import quote, urlsplit

from websockets.sync.client import connect

from spanledger.instrumentation import instrument, model_call, session, task, tool_call
from tests.support import spans
from tests.support.spans import SDK, chat, request


def follow(server, session_id, **options):
    return connect(f"ws{server.url[4:]}/api/sessions/{quote(session_id, safe='')}/rounds", proxy=None, **options)


def receive(client):
    return json.loads(client.recv(timeout=30))


def answer(input_tokens, **options):
    with model_call("gpt-5-mini", provider="openai", **options) as call:
        call.usage(input_tokens=input_tokens, output_tokens=20, cached_input_tokens=5)


def test_rounds_so_far_then_each_new_one_while_another_process_is_in_its_turn(server, tracing):
    in_process = []
    tracing = instrument(on_round=in_process.append)
    with session("chat/1"):
        with task():
            answer(10)
        assert tracing.flush()
        with follow(server, "chat/1") as client, task() as turn:
            messages = [receive(client)]
            answer(11, event_name="lookup")
            messages.append(receive(client))
            answer(99, call_kind="argument_fallback")
            with tool_call("lookup"):
                pass
            answer(12)
            messages.append(receive(client))
    figures = [(one["round_index"], one["prompt_tokens"], one["total_tokens"], one["had_event"]) for one in messages]
    assert figures == [(1, 10, 30, False), (1, 11, 31, True), (2, 12, 32, False)]
    assert messages[2]["task_id"] == turn.task_id
    assert tracing.flush()
    assert in_process == messages


def test_a_corrected_round_keeps_its_id_and_repeats_send_nothing(shared_server):
    label = {"gen_ai.conversation.id": "corrected"}
    step = chat(spans.task(), 10, 30, (None, None), more=label)
    sdk = chat(step, 11, 29, (100, 7), scope=SDK)
    with follow(shared_server, "corrected") as client:
        shared_server.send(request(step))
        first = receive(client)
        shared_server.send(request(sdk))
        second = receive(client)
        shared_server.send(request(step, sdk, chat(more={"gen_ai.conversation.id": "another"})))
        shared_server.send(request(chat(step.parent, 40, 50, (1, 1), more=label)))
        third = receive(client)
    assert [(one["round_index"], one["total_tokens"]) for one in (first, second, third)] == [
        (1, None),
        (1, 107),
        (2, 2),
    ]
    assert first["round_id"] == second["round_id"] != third["round_id"]


def test_a_round_that_proves_to_be_a_clone_is_retracted(shared_server):
    label = {"gen_ai.conversation.id": "replayed", "spanledger.metric_key": "k"}
    with follow(shared_server, "replayed") as client:
        shared_server.send(request(chat(None, 500, 510, more=label)))
        replay = receive(client)
        shared_server.send(request(chat(None, 10, 20, more=label)))
        changes = {one["type"]: one["round_id"] for one in (receive(client), receive(client))}
    assert changes["round_retracted"] == replay["round_id"] != changes["round_stats"]


def test_a_client_that_reads_nothing_holds_nobody_up(shared_server):
    stuck = socket.socket()
    stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    stuck.connect(("127.0.0.1", urlsplit(shared_server.url).port))
    options = {"sock": stuck, "max_queue": 1, "compression": None, "close_timeout": 0}
    turn = spans.task(end=10**6, session="busy")
    with follow(shared_server, "busy", **options), follow(shared_server, "busy") as quick:
        shared_server.send(request(turn, *(chat(turn, 10 * n, 10 * n + 5) for n in range(2000))))
        assert [receive(quick)["round_index"] for _ in range(2000)] == list(range(1, 2001))
        assert shared_server.get("/api/sessions/busy/usage")["session"]["call_count"] == 2000
