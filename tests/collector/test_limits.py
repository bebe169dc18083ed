"""What a request may become. The full-size offenders run against a real server, whose time and memory are capped."""

import gzip
import json
import random
import subprocess

import pytest

from spanledger.collector.limits import MAX_REQUEST_BYTES, Allowance, RequestLimit, TooLarge, Undecodable
from spanledger.collector.otlp_json import check_json
from spanledger.collector.otlp_protobuf import check_protobuf, decode_protobuf
from tests.support import corpus, offenders
from tests.support.offenders import COMPRESSORS, JSON, OVERSIZED, BareGrpc, measured
from tests.support.otlp import as_protobuf
from tests.support.server import COMMAND, Server
from tests.support.spans import chat, request

MOST_CPU_S, MOST_MB = 20, 500  # the time stops a runaway, and leaves room for a slow or busy machine
RESOURCE_EXHAUSTED = 8


class Small(Allowance):
    def __init__(self, **maximum):
        super().__init__()
        self._maximum = maximum

    def maximum(self, limit):
        return self._maximum.get(limit.name, 10**9)


def test_spans_are_counted_exactly_before_they_are_built():
    three = request(chat(), chat(), chat())
    text = json.dumps({"result": three}).encode() + b" " * 1000
    check_protobuf(as_protobuf(three), Small(SPANS=3))
    check_json(text, Small(SPANS=3, BRACKETS=1000, EVENTS=0))
    with pytest.raises(TooLarge, match="2 spans"):
        check_protobuf(as_protobuf(three), Small(SPANS=2))
    with pytest.raises(TooLarge, match="2 spans"):
        check_json(text, Small(SPANS=2, BRACKETS=1000, EVENTS=0))


def test_commas_in_a_text_are_no_fields():
    text = json.dumps(['a,"b,\\', ",,,\\" * 300_000, 1]).encode()
    check_json(text, Small(FIELDS=3))
    with pytest.raises(TooLarge, match="2 fields"):
        check_json(text, Small(FIELDS=2))


def test_a_larger_size_limit_raises_the_others():
    limits = [Allowance(n * MAX_REQUEST_BYTES // 2).maximum(RequestLimit.SPANS) for n in (1, 2, 4)]
    assert limits == [100_000, 100_000, 200_000]


def test_damaged_protobuf_is_only_ever_refused():
    body, seeded, refused = as_protobuf(request(chat(more={"a": [1.5, {"b": True}]}), chat())), random.Random(0), 0
    for _ in range(2000):
        damaged = bytearray(body)
        damaged[seeded.randrange(len(body))] = seeded.randrange(256)
        try:
            decode_protobuf(bytes(damaged))
        except Undecodable:
            refused += 1
    assert refused > 100


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("limits") / "ledger.db") as running:
        yield running


def slow_but(quick, names):
    return [name if name == quick else pytest.param(name, marks=pytest.mark.programs) for name in names]


@pytest.mark.parametrize("name", slow_but("spans", OVERSIZED))
def test_an_oversized_request_is_refused_quickly(server, name):
    (kind, _, limit), body = OVERSIZED[name], offenders.oversized(name)
    with measured(server.process) as cost:
        response = offenders.post(server, body, kind)
    assert (response.status_code, limit.encode() in response.content) == (413, True)
    assert (cost.cpu_s < MOST_CPU_S, cost.peak_mb < MOST_MB) == (True, True), cost
    if kind != JSON:
        with measured(server.process) as cost, BareGrpc(server) as client:
            assert client.export(body, encoding="gzip")[0] == RESOURCE_EXHAUSTED
        assert (cost.cpu_s < MOST_CPU_S, cost.peak_mb < MOST_MB) == (True, True), cost
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("encoding", slow_but("zstd", COMPRESSORS))
def test_decompression_stops_at_the_limit(server, encoding):
    with measured(server.process) as cost:
        response = offenders.post(server, offenders.bomb(encoding, 600), encoding=encoding)
    assert (response.status_code, b"64 MiB" in response.content, cost.peak_mb < MOST_MB) == (413, True, True)


@pytest.mark.programs
@pytest.mark.parametrize("name", [name for name, (kind, _, _) in OVERSIZED.items() if kind == JSON])
def test_an_oversized_line_of_a_file_costs_only_itself(name, tmp_path):
    after = gzip.compress(b"\n" + json.dumps(request(chat())).encode())
    (tmp_path / "f.gz").write_bytes(offenders.oversized(name) + after)
    command = [*COMMAND, "import", "f.gz", "--db", "ledger.db"]
    pipes = {"text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process, measured(process) as cost:
        out, err = process.communicate(timeout=offenders.PATIENCE_S)
    assert (process.returncode, out, OVERSIZED[name][2] in err) == (2, "Imported 1 span.\n", True)
    assert cost.peak_mb < MOST_MB


@pytest.mark.programs
def test_a_full_batch_of_the_collectors_with_many_attributes_is_taken(server):
    one = request(chat(more={f"app.field.{n}": n for n in range(90)}), run="full")
    (resource,), body = one["resourceSpans"], as_protobuf(one)
    old_id = bytes.fromhex(trace_id := corpus.span_of(one)["traceId"])
    ids = [(10**12 + n).to_bytes(16) for n in range(8192)]
    as_json = ",".join(json.dumps(resource).replace(trace_id, new.hex(), 1) for new in ids)
    for kind, batch in (
        (offenders.PROTOBUF, b"".join(body.replace(old_id, new, 1) for new in ids)),
        (JSON, f'{{"resourceSpans": [{as_json}]}}'),
    ):
        assert offenders.post(server, batch, kind, "identity").status_code == 200
    assert server.get("/api/runs/full/usage/summary")["total_tokens"] == 8192 * 110
