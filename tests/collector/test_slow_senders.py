"""Senders that stall, and clients that sit idle, hold nothing that others need."""

import tempfile
import time
from contextlib import ExitStack, closing

import pytest

from spanledger.cli.server import CLOSE_AFTER_S
from spanledger.collector.bodies import IN_MEMORY_BYTES, REQUESTS_ON_DISK, Upload, UploadQuota
from spanledger.ledger.errors import StoreBusy
from tests.pipeline.checks import assert_equals_load, deliver, summary_of
from tests.support import load, offenders
from tests.support.offenders import BareGrpc, idle_websockets, measured, stalled_http, stalled_senders
from tests.support.otlp import as_protobuf, grpc_export
from tests.support.server import Server
from tests.support.spans import chat, request

OK, UNAVAILABLE, UNAUTHENTICATED = 0, 14, 16


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("slow") / "ledger.db", env={"SPANLEDGER_TOKEN": "t"}) as running:
        running.http.headers["Authorization"] = "Bearer t"
        yield running
        assert "Traceback" not in running.log


@pytest.mark.programs
def test_stalled_senders_hold_neither_a_turn_nor_memory(server):
    def large():
        return as_protobuf(request(chat(more={"x": "x" * 20 * 2**20}), run="beside"))

    with measured(server.process) as cost, stalled_senders(server, token="t"):
        assert offenders.post(server, large(), encoding="identity", token="t").status_code == 200
        grpc_export(server, large(), "t")
    assert summary_of(server, "beside")["total_tokens"] == 220
    assert cost.peak_mb < 300  # the stalled bodies alone are 377 MB


def test_the_token_is_checked_before_the_body_is_read(server):
    with BareGrpc(server) as client, stalled_http(server, sent=0, declared=1000) as connection:
        assert client.status(client.begin(None))[0] == UNAUTHENTICATED
        assert connection.recv(12) == b"HTTP/1.1 401"


def test_a_stalled_call_does_not_hold_up_its_own_connection(server):
    body = as_protobuf(request(chat(), run="late"))
    with BareGrpc(server) as client:
        slow = client.begin(body[:9], declared=len(body), token="t")
        assert client.export(b"", token="t")[0] == OK
        client.send(slow, body[9:])
        assert client.finish(slow)[0] == OK
    assert summary_of(server, "late")["total_tokens"] == 110


def test_with_the_disk_space_for_bodies_taken_small_ones_still_pass():
    size = 2 * IN_MEMORY_BYTES
    quota = UploadQuota(size)
    with ExitStack() as stack:
        for _ in range(REQUESTS_ON_DISK):
            stack.enter_context(closing(Upload(quota))).add(bytes(size))
        with closing(Upload(quota)) as upload:
            upload.add(bytes(IN_MEMORY_BYTES))
            with pytest.raises(StoreBusy):
                upload.add(b"x")
    assert quota.free == REQUESTS_ON_DISK * size


def test_without_a_temporary_folder_two_large_bodies_wait_in_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    body = b"ab" * IN_MEMORY_BYTES
    quota = UploadQuota(len(body))
    with closing(Upload(quota)) as first, closing(Upload(quota)) as second, closing(Upload(quota)) as third:
        first.add(body)
        second.add(body)
        with pytest.raises(StoreBusy):
            third.add(body)
        assert first.read() == body


@pytest.mark.programs
def test_a_call_under_way_is_answered_before_the_server_stops(tmp_path):
    body = as_protobuf(request(chat()))
    with Server(tmp_path / "ledger.db") as server, BareGrpc(server) as client:
        slow = client.begin(body[:9], declared=len(body))
        assert client.export(b"")[0] == OK
        server.process.terminate()
        assert any(time.sleep(0.05) or client.export(b"")[0] == UNAVAILABLE for _ in range(400))
        client.send(slow, body[9:])
        assert (client.finish(slow)[0], server.process.wait(30)) == (OK, 0)


@pytest.mark.programs
def test_whatever_stalls_is_ended_and_what_is_only_idle_is_not(server):
    def read_to_end(connection):
        return b"".join(iter(lambda: connection.recv(4096), b""))

    with ExitStack() as stack:
        began, keep = time.monotonic(), stack.enter_context
        body, headers = keep(stalled_http(server, token="t")), keep(stalled_http(server, sent=None))
        form, refused = keep(stalled_http(server, path="/")), keep(stalled_http(server, declared=99))
        assert refused.recv(4096).startswith(b"HTTP/1.1 401")
        refused.sendall(b"more")
        client, (websocket,) = keep(BareGrpc(server)), keep(idle_websockets(server, 1, token="t"))
        silent = keep(offenders.connect_to(server.grpc_address))

        assert client.status(client.begin(b"x", declared=2, token="t"))[0] == UNAVAILABLE
        assert read_to_end(body).startswith(b"HTTP/1.1 503")
        for connection in (headers, form, refused, silent):
            read_to_end(connection)
        assert time.monotonic() - began < CLOSE_AFTER_S + 10
        assert client.export(as_protobuf(request(chat(more={"gen_ai.conversation.id": "idle-0"}))), token="t")[0] == OK
        assert "round_stats" in websocket.recv(timeout=30)


@pytest.mark.programs
def test_idle_websockets_cost_no_more_than_one(server):
    def cpu_beside(count):
        with idle_websockets(server, count, token="t"):
            time.sleep(3)
            with measured(server.process) as cost:
                for _ in range(10):
                    server.send(request(chat(more={"gen_ai.conversation.id": "busy"})))
                    time.sleep(0.5)
        return cost.cpu_s

    assert cpu_beside(300) < 2 * cpu_beside(1) + 0.1


@pytest.mark.programs
def test_a_sender_and_a_reader_beside_all_offenders(database):
    bodies, totals = load.generate(200, run_id="r", batch_size=64)
    with Server(database) as server, measured(server.process):
        with offenders.offending(server) as report:
            for body in bodies:
                assert deliver(server, [body]).retries == 0
                summary_of(server, "r")
        assert set(report.refusals) == {413}
        assert_equals_load(summary_of(server, "r"), totals)
        assert [run["run_id"] for run in server.get("/api/runs")["items"]] == ["r"]
