"""Models over gRPC. The sellers' gRPC SDKs cap protobuf below our other tests, so these use grpcio and its `Struct`."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf.json_format import ParseDict
from google.protobuf.struct_pb2 import Struct

from spanledger.instrumentation import BudgetExceeded

GEMINI = "/google.ai.generativelanguage.v1beta.GenerativeService/"
REQUEST = SimpleNamespace(model="models/gemini-2.5-flash")
CODECS = {"request_serializer": lambda _: b"", "response_deserializer": Struct.FromString}
PIECE = {"candidates": [{}], "usageMetadata": {"promptTokenCount": 1000}}
LAST = {
    "candidates": [{"finishReason": "STOP"}],
    "usageMetadata": {"promptTokenCount": 1000, "candidatesTokenCount": 100},
}
COST = 0.0003 + 0.00025  # at $0.30 and $2.50


class Scripted(grpc.GenericRpcHandler):
    def __init__(self):
        self.script, self.asked = [], 0

    def service(self, details):
        return grpc.unary_stream_rpc_method_handler(self.answer, response_serializer=Struct.SerializeToString)

    def answer(self, request, context):
        self.asked += 1
        for one in self.script:
            yield context.abort(one, "scripted") if isinstance(one, grpc.StatusCode) else ParseDict(one, Struct())


@pytest.fixture
def seller():
    scripted = Scripted()
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [scripted])
        scripted.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        yield scripted
        server.stop(None).wait()


def ask_sync(address, method, is_stream):
    with grpc.insecure_channel(address) as channel:
        if is_stream:
            return list(channel.unary_stream(method, **CODECS)(REQUEST))
        return [channel.unary_unary(method, **CODECS)(REQUEST)]


def ask_async(address, method, is_stream):
    async def ask():
        async with grpc.aio.insecure_channel(address) as channel:
            if is_stream:
                return [one async for one in channel.unary_stream(method, **CODECS)(REQUEST)]
            return [await channel.unary_unary(method, **CODECS)(REQUEST)]

    return asyncio.run(ask())


@pytest.fixture(params=[ask_sync, ask_async])
def ask(request, seller):
    return lambda method: request.param(seller.address, method, "Stream" in method or "Chunk" in method)


@pytest.mark.parametrize(("method", "script"), [("GenerateContent", [LAST]), ("StreamGenerateContent", [PIECE, LAST])])
def test_a_call_is_counted_and_the_next_is_stopped(method, script, ask, seller, recording, warnings):
    seller.script = script
    with recording(max_tokens=1) as seen:
        assert len(ask(GEMINI + method)) == len(script)
        with pytest.raises(BudgetExceeded):
            ask(GEMINI + method)
    assert (seen.calls, seen.cost, seen.flags, seller.asked, warnings()) == ((1, 0), COST, {}, 1, [])


def test_xai_states_its_reasoning_beside_its_output(ask, seller, recording):
    usage = {"promptTokens": 1000, "completionTokens": 10, "reasoningTokens": 90, "costInUsdTicks": "5000000"}
    seller.script = [*[{"model": "grok-4"}] * 4, {"outputs": [{"finishReason": "REASON_STOP"}]}, {"usage": usage}]
    with recording() as seen:
        ask("/xai_api.Chat/GetCompletionChunk")
    assert (seen.summary.total_output_tokens, seen.cost, seen.flags) == (100, 0.0005, {})


@pytest.mark.parametrize(
    ("method", "script", "calls", "flags"),
    [
        ("GenerateContent", [grpc.StatusCode.RESOURCE_EXHAUSTED], (0, 1), {}),
        ("StreamGenerateContent", [grpc.StatusCode.UNAVAILABLE], (0, 1), {}),
        ("GenerateContent", [grpc.StatusCode.DEADLINE_EXCEEDED], (0, 1), {"cut_off_calls": 1}),
        ("StreamGenerateContent", [PIECE, grpc.StatusCode.INTERNAL], (0, 1), {"cut_off_calls": 1}),
        ("EmbedContent", [grpc.StatusCode.INVALID_ARGUMENT], (0, 0), {}),
    ],
)
def test_a_refusal_is_free_and_a_cut_is_a_gap(method, script, calls, flags, ask, seller, recording):
    seller.script = script
    with recording() as seen, pytest.raises(grpc.RpcError):
        ask(GEMINI + method)
    assert (seen.calls, seen.flags) == (calls, flags)


def test_other_work_is_a_gap_and_other_traffic_passes(ask, seller, recording):
    seller.script = [{}]
    with recording() as seen:
        ask("/xai_api.Image/GenerateImage")
    assert seen.flags == {"unread_usage": 1}
    assert "Image/GenerateImage" in seen.summary.advice[0].message
    with recording(max_cost=0) as seen:
        for method in (f"{GEMINI}CountTokens", "/opentelemetry.proto.collector.trace.v1.TraceService/Export"):
            ask(method)
        for method in (
            "FetchFeatureValues",
            "ReadIndexDatapoints",
            "SearchDataItems",
            "LookupStudy",
            "RemoveDatapoints",
        ):
            ask(f"/google.cloud.aiplatform.v1.AnyService/{method}")
        ask("/google.ai.generativelanguage.v1beta.PermissionService/CreatePermission")
        ask("/shop.Writer/GenerateContent")
        with pytest.raises(BudgetExceeded):
            ask("/xai_api.Documents/Search")
    assert (seen.calls, seen.flags) == ((0, 0), {})
