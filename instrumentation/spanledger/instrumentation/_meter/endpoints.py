"""Which HTTP requests go to a model, and what they ask for.

Other services have paths like a model's. So a path only makes a candidate, and evidence makes it certain: an SDK's
header, a seller's host, the body's shape or a listed model. Without any of those, the answer decides.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from spanledger.instrumentation._meter.bodies import decode_fields
from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.ledger.dialects.producers.conventions import FETCH
from spanledger.ledger.dialects.producers.meter import WEBSOCKET
from spanledger.ledger.pricing.catalogue import is_listed, seller_at
from spanledger.ledger.text import label

Body = bytes | bytearray | str | Mapping[str, Any] | None
"""As it is sent, or the fields that it is made of. None if it cannot be read without using it up."""


MAX_PROVEN_ROUTES = 1_024


class Outgoing(NamedTuple):
    """A request, as any client has it."""

    method: str
    host: str
    port: int | None
    path: str
    """Decoded, and without its query."""
    header: Callable[[str], object]
    body: Body


class Endpoint(NamedTuple):
    operation: str
    path: re.Pattern[str]
    provider: str
    needs: tuple[str, ...]
    """Without these fields, a request is something else, even on a seller's host. `a|b` is either."""
    shape: tuple[str, ...]
    """With these fields, it goes to a model, on any host."""
    job: str | None
    """What it starts, if that is billed later and out of the meter's sight."""


def _endpoint(
    operation: str, path: str, provider: str = "openai", *, needs: str = "", shape: str = "", job: str | None = None
) -> Endpoint:
    return Endpoint(operation, re.compile(f"(?:{path})/?$"), provider, tuple(needs.split()), tuple(shape.split()), job)


_AZURE = r"/openai/deployments/(?P<model>[^/]+)"
_GOOGLE = r"/(?:models|tunedModels|endpoints)/(?P<model>[^/:]+)"
_PUBLISHED = r"(?:/publishers/[^/]+|/v1(?:beta|alpha))/models/(?P<model>(?!count-tokens)[^/:]+)"
_BEDROCK = "/model/(?P<model>.+)/(?:converse|converse-stream|invoke|invoke-with-response-stream)"
_RESPONSE_INPUT = "input|prompt|previous_response_id|conversation|instructions"
_OPENAI_ENDPOINTS = (  # the operation, its path, what it needs, and its shape
    ("chat", "/chat/completions", "", "messages"),
    ("chat", "/responses(?:/compact)?", f"model|prompt {_RESPONSE_INPUT}", f"model {_RESPONSE_INPUT}"),
    ("text_completion", "/completions", "model prompt", "model prompt"),
    ("embeddings", "/embeddings", "model input", "model input"),
    ("image_generation", "/images/(?:generations|edits)", "prompt", "model prompt"),
    ("image_generation", "/images/variations", "", "model image"),
    ("speech", "/audio/speech", "input", "model input"),
    ("transcription", "/audio/(?:transcriptions|translations)", "", "model file"),
)
_FETCHES = r"/responses/resp_[^/]+|/v1\w*/interactions/[^/]+"
_GEMINI, _VERTEX, _AWS = "gcp.gemini", "gcp.vertex_ai", "aws.bedrock"

# The first whose path fits wins.
_POSTS = (
    *(_endpoint(kind, _AZURE + path, "azure.ai.openai", shape=shape) for kind, path, _, shape in _OPENAI_ENDPOINTS),
    *(_endpoint(kind, path, needs=needs, shape=shape) for kind, path, needs, shape in _OPENAI_ENDPOINTS),
    _endpoint("chat", "/messages", "anthropic", needs="model messages", shape="model messages"),
    _endpoint("generate_content", f"{_GOOGLE}:(?:generateContent|streamGenerateContent)", _GEMINI, shape="contents"),
    _endpoint("embeddings", f"{_GOOGLE}:(?:embedContent|batchEmbedContents)", _GEMINI, shape="content|requests"),
    _endpoint("chat", f"{_PUBLISHED}:(?:rawPredict|streamRawPredict)", _VERTEX, shape="messages"),
    _endpoint("image_generation", f"{_PUBLISHED}:predict", _GEMINI, shape="instances"),
    _endpoint(
        "generate_content",
        r"/v1\w*(?:/projects/.+)?/interactions",
        _GEMINI,
        needs="model|agent input",
        shape="model input",
    ),
    _endpoint("chat", _BEDROCK, _AWS, shape="messages|inputText"),
    _endpoint("chat", r"/v1\w*/decisions", needs="model", shape="model questions"),
    _endpoint("chat", "/v2/chat", needs="model", shape="model messages"),
    _endpoint("chat", "/v1/ocr", needs="model", shape="model document"),
    _endpoint("embeddings", "/v[12]/embed", needs="model", shape="model texts|inputs|images"),
    _endpoint("rerank", "/v[12]/rerank", needs="model", shape="model query documents"),
    _endpoint(FETCH, f"(?:{_FETCHES})/cancel"),
    _endpoint("batch", "/v1/messages/batches", "anthropic", shape="requests", job="a batch"),
    _endpoint("batch", "/batches", needs="input_file_id", shape="endpoint completion_window", job="a batch"),
    _endpoint(
        "batch", f"{_GOOGLE}:(?:batchGenerateContent|asyncBatchEmbedContent)", _GEMINI, shape="batch", job="a batch"
    ),
    _endpoint("batch", "/locations/[^/]+/batchPredictionJobs", _VERTEX, shape="model inputConfig", job="a batch"),
    _endpoint("batch", "/model-invocation-job", _AWS, shape="modelId inputDataConfig", job="a batch"),
    _endpoint(
        "video", "/v1/videos(?:/edits|/extensions|/[^/]+/remix)?", needs="prompt", shape="model prompt", job="a video"
    ),
    _endpoint("video", f"{_GOOGLE}:predictLongRunning", _GEMINI, shape="instances", job="a video"),
    _endpoint(
        "invocation", "/async-invoke", _AWS, needs="modelId", shape="modelInput", job="an asynchronous invocation"
    ),
    _endpoint(
        "cache", "/cachedContents", _GEMINI, needs="model", shape="contents|systemInstruction", job="a stored cache"
    ),
)
_ENDPOINTS = {"POST": _POSTS, "GET": (_endpoint(FETCH, _FETCHES),)}

# One search lets other traffic pass.
may_go_to_a_model = re.compile(
    r"completions|/responses|/messages|/embed|/images/|/audio/|:[a-z]\w+/?$|/model|/interactions|/batch|/videos"
    r"|/decisions|/v2/chat|/ocr|/rerank|/async-invoke|/cachedContents"
).search
_WEBSOCKETS = re.compile(r"/(?:v1|openai)/(?:realtime|responses|live/sessions)\b|/ws/google\.[\w./]+Bidi")
_NAMES_A_MODEL = re.compile(r"/realtime[\w/]*\?(?:.*&)?(?:model=|deployment=|intent=transcription|call_id=rtc_)")
_VERSIONED = re.compile(r"/v1/(?:messages|responses|completions|embeddings|audio/speech|images/\w+)/?$")
_SDKS = re.compile(r"(?:Async)?(?:(?:Azure)?OpenAI|Anthropic|Groq|Together|Cerebras)\w*/|litellm/|google-genai-sdk/")
_SIGNED_FOR_BEDROCK = "/bedrock/aws4_request"
# The price table gives these to a seller, but they serve much else, or anybody's application.
_SHARED_HOSTS = re.compile(
    r"(?<!generativelanguage)(?<!aiplatform)(?<!claude)\.googleapis\.com$"
    r"|\.(?:azure-api\.net|cognitiveservices\.azure\.com|modal\.run|modal\.direct)$"
)
_ROLES = ("user", "system", "developer", "assistant", "tool", "function")
_KEYS_OF_ITEMS = {"instances": ("prompt", "content", "image"), "requests": ("params", "content")}
_FORM_FIELD = re.compile(rb'; name="(\w{1,40})"(?:; filename[^\r\n]*)?\r\n(?:[^\r\n]+\r\n)*\r\n([^\r\n]{0,256})')
_MAKERS = (
    (re.compile(r"(?:^|/)(?:gpt-|chatgpt-|o\d)"), "openai"),
    (re.compile(r"(?:^|/)claude-"), "anthropic"),
    (re.compile(r"(?:^|/)gemini-"), _GEMINI),
)
_SHORT_FIELDS = ("model", "stream", "service_tier", "completion_window")

_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_proven_routes: OrderedDict[tuple[object, ...], None] = OrderedDict()


@dataclass(slots=True)
class ModelRequest:
    operation: str
    host: str | None
    provider: str
    job: str | None
    model: str | None
    streamed: bool = False
    tier: str | None = None
    characters: int | None = None
    """Of the text that is to be spoken."""
    unproven_route: tuple[object, ...] | None = None
    """Where nothing but the path speaks for a model: the server, the path and the model's name."""

    @property
    def is_certain(self) -> bool:
        return self.unproven_route is None


def model_request(outgoing: Outgoing) -> ModelRequest | None:
    """None for all other traffic."""
    host, path = outgoing.host, outgoing.path
    for endpoint in _ENDPOINTS.get(outgoing.method.upper(), ()):
        if found := endpoint.path.search(path):
            break
    else:
        return None
    read = _fields_of(outgoing, (*_SHORT_FIELDS, "input") if endpoint.operation == "speech" else _SHORT_FIELDS)
    if read is not None and not _has(endpoint.needs, read.__contains__):
        return None
    in_path = found.groupdict().get("model")
    fields = {**(read or {}), **({"model": in_path} if in_path else {})}
    model = label(_text(fields.get("model")))
    route = host, outgoing.port, path, model
    # A seller has free endpoints with such paths too, which only the body would tell apart.
    may_be_free = read is None and endpoint.needs and not _VERSIONED.search(path)
    is_certain = (
        (not may_be_free and _is_for_a_seller(host, outgoing.header))
        or (endpoint.shape and _has(endpoint.shape, lambda name: name in fields and _fits(name, fields[name])))
        or route in _proven_routes
        or (model and is_listed(model))
    )
    if endpoint.job and not is_certain:
        return None  # its answer has no usage to prove it by
    operation = "embeddings" if in_path and "embed" in in_path and not endpoint.job else endpoint.operation
    spoken = _text(fields.get("input")) if operation == "speech" else None
    window = _text(fields.get("completion_window"))
    return ModelRequest(
        operation,
        host,
        _provider(endpoint, host, path, model),
        endpoint.job,
        model,
        streamed=fields.get("stream") in (True, "true") or "stream" in path.rpartition("/")[2],
        tier=label(f"completion_window_{window}" if window else _text(fields.get("service_tier"))),
        characters=None if spoken is None else len(spoken),
        unproven_route=None if is_certain else route,
    )


def model_connection(host: str, path_and_query: str, header: Callable[[str], object]) -> ModelRequest | None:
    """None for all other WebSockets."""
    if not (found := _WEBSOCKETS.search(path_and_query)):
        return None
    is_geminis = "google" in found[0]
    if not (is_geminis or _NAMES_A_MODEL.search(path_and_query) or _is_for_a_seller(host, header)):
        return None
    return ModelRequest("connection", host, _GEMINI if is_geminis else "openai", WEBSOCKET, None)


def remember_as_proven(route: tuple[object, ...]) -> None:
    """A model has answered there, so budgets may stop the next such request."""
    keep_latest(_proven_routes, route, None, MAX_PROVEN_ROUTES)


def is_sellers_host(host: str) -> bool:
    return seller_at(host) is not None and not _SHARED_HOSTS.search(host)


def header_reader(headers: Any) -> Callable[[str], object]:
    """For headers as a caller may give them: a mapping in any case, pairs, or None."""
    pairs = list(headers.items() if hasattr(headers, "items") else headers if isinstance(headers, list | tuple) else ())
    return lambda wanted: next((value for name, value in pairs if str(name).lower() == wanted), None)


def _is_for_a_seller(host: str, header: Callable[[str], object]) -> bool:
    """It goes to a seller's host, or comes from a seller's SDK."""
    return bool(
        _SDKS.search(str(header("user-agent")))
        or header("anthropic-version")
        or _SIGNED_FOR_BEDROCK in str(header("authorization"))
        or is_sellers_host(host)
    )


def _has(names: tuple[str, ...], is_there: Callable[[str], bool]) -> bool:
    return all(any(map(is_there, either.split("|"))) for either in names)


def _fits(name: str, value: Any) -> bool:
    """Whether a field holds what a model's API has there. A list is judged by its first item."""
    if name == "model":
        return isinstance(value, str)
    if name != "messages" and name not in _KEYS_OF_ITEMS:
        return True
    try:
        items = _decode_items(value) if isinstance(value, msgspec.Raw) else value
        if not items:
            return isinstance(items, list)
        first = decode_fields(items[0]) if isinstance(items[0], msgspec.Raw) else items[0]
        if name != "messages":
            return not first.keys().isdisjoint(_KEYS_OF_ITEMS[name])
        role = first["role"]
        return (msgspec.json.decode(role) if isinstance(role, msgspec.Raw) else role) in _ROLES
    except (ValueError, TypeError, LookupError, AttributeError):
        return False


def _fields_of(outgoing: Outgoing, wanted: tuple[str, ...]) -> Mapping[str, Any] | None:
    """None if they cannot be read. Only the wanted values are decoded, so a long prompt costs little."""
    body = outgoing.body
    if body is None or isinstance(body, Mapping):
        return body
    if isinstance(body, bytes | bytearray) and body.startswith(b"--"):
        return {name.decode(): value.decode(errors="replace") for name, value in _FORM_FIELD.findall(body)}
    try:
        fields: dict[str, Any] = decode_fields(body)
        return fields | {name: msgspec.json.decode(fields[name]) for name in wanted if name in fields}
    except (ValueError, RecursionError):
        start = body[:64] if isinstance(body, str) else body[:64].decode("utf-8-sig", errors="replace")
        may_be_an_object = start.lstrip().startswith("{") or outgoing.header("content-encoding")
        return None if may_be_an_object else {}


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _provider(endpoint: Endpoint, host: str, path: str, model: str | None) -> str:
    """The ledger goes by the host where it knows that. A proxy speaks one API for every maker's models."""
    if "/publishers/" in path or "/locations/" in path:
        return _VERTEX
    if host.startswith("bedrock"):
        return _AWS
    if endpoint.provider not in ("openai", "anthropic"):
        return endpoint.provider
    return next((maker for pattern, maker in _MAKERS if pattern.search(model or "")), endpoint.provider)
