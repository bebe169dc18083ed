"""Which HTTP requests go to a model, and what they ask for.

Other services have paths like a model's. So a path only makes a candidate, and evidence makes it certain: an SDK's
header, a seller's host, the body's fields or a listed model. Without any of those, the answer decides.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.ledger.dialects.producers.conventions import FETCH
from spanledger.ledger.dialects.producers.meter import WEBSOCKET
from spanledger.ledger.pricing.catalogue import is_listed, seller_at
from spanledger.ledger.text import label

RequestBody = bytes | bytearray | str | Mapping[str, Any] | None
"""A request's body as it is sent, or the fields that it is made of. None if reading it would use it up."""

_MAX_PROVEN_ROUTES = 1_024


class HttpRequest(NamedTuple):
    """An outgoing request, in the same form for every HTTP client."""

    method: str
    host: str
    port: int | None
    path: str
    """The path, decoded and without its query."""
    header: Callable[[str], object]
    body: RequestBody


@dataclass(slots=True)
class ModelRequest:
    """What a request to a model asks for."""

    operation: str
    host: str | None
    provider: str
    job: str | None
    model: str | None
    streamed: bool = False
    tier: str | None = None
    characters: int | None = None
    """The length of the text that is to be spoken."""
    unproven_route: tuple[object, ...] | None = None
    """The host, port, path and model, if only the path suggests a model. The answer must then prove it."""

    @property
    def is_certain(self) -> bool:
        return self.unproven_route is None


class _Endpoint(NamedTuple):
    operation: str
    path: re.Pattern[str]
    provider: str
    requires: tuple[str, ...]
    """The body's fields without which a request is something else, even on a seller's host. `a|b` means either."""
    proven_by: tuple[str, ...]
    """The body's fields that prove, on any host, that a request goes to a model."""
    job: str | None
    """What the request starts, such as "a batch", if that is billed later and out of the meter's sight."""


def _endpoint(
    operation: str,
    path: str,
    provider: str = "openai",
    *,
    requires: str = "",
    proven_by: str = "",
    job: str | None = None,
) -> _Endpoint:
    return _Endpoint(
        operation, re.compile(f"(?:{path})/?$"), provider, tuple(requires.split()), tuple(proven_by.split()), job
    )


_AZURE = r"/openai/deployments/(?P<model>[^/]+)"
_GOOGLE = r"/(?:models|tunedModels|endpoints)/(?P<model>[^/:]+)"
_PUBLISHED = r"(?:/publishers/[^/]+|/v1(?:beta|alpha))/models/(?P<model>(?!count-tokens)[^/:]+)"
_BEDROCK = "/model/(?P<model>.+)/(?:converse|converse-stream|invoke|invoke-with-response-stream)"
_RESPONSE_INPUT = "input|prompt|previous_response_id|conversation|instructions"
_OPENAI_ENDPOINTS = (  # operation, path, requires, proven_by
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
    *(
        _endpoint(kind, _AZURE + path, "azure.ai.openai", proven_by=proven_by)
        for kind, path, _, proven_by in _OPENAI_ENDPOINTS
    ),
    *(
        _endpoint(kind, path, requires=requires, proven_by=proven_by)
        for kind, path, requires, proven_by in _OPENAI_ENDPOINTS
    ),
    _endpoint("chat", "/messages", "anthropic", requires="model messages", proven_by="model messages"),
    _endpoint(
        "generate_content", f"{_GOOGLE}:(?:generateContent|streamGenerateContent)", _GEMINI, proven_by="contents"
    ),
    _endpoint("embeddings", f"{_GOOGLE}:(?:embedContent|batchEmbedContents)", _GEMINI, proven_by="content|requests"),
    _endpoint("chat", f"{_PUBLISHED}:(?:rawPredict|streamRawPredict)", _VERTEX, proven_by="messages"),
    _endpoint("image_generation", f"{_PUBLISHED}:predict", _GEMINI, proven_by="instances"),
    _endpoint(
        "generate_content",
        r"/v1\w*(?:/projects/.+)?/interactions",
        _GEMINI,
        requires="model|agent input",
        proven_by="model input",
    ),
    _endpoint("chat", _BEDROCK, _AWS, proven_by="messages|inputText"),
    _endpoint("chat", r"/v1\w*/decisions", requires="model", proven_by="model questions"),
    _endpoint("chat", "/v2/chat", requires="model", proven_by="model messages"),
    _endpoint("chat", "/v1/ocr", requires="model", proven_by="model document"),
    _endpoint("embeddings", "/v[12]/embed", requires="model", proven_by="model texts|inputs|images"),
    _endpoint("rerank", "/v[12]/rerank", requires="model", proven_by="model query documents"),
    _endpoint(FETCH, f"(?:{_FETCHES})/cancel"),
    _endpoint("batch", "/v1/messages/batches", "anthropic", proven_by="requests", job="a batch"),
    _endpoint("batch", "/batches", requires="input_file_id", proven_by="endpoint completion_window", job="a batch"),
    _endpoint(
        "batch", f"{_GOOGLE}:(?:batchGenerateContent|asyncBatchEmbedContent)", _GEMINI, proven_by="batch", job="a batch"
    ),
    _endpoint("batch", "/locations/[^/]+/batchPredictionJobs", _VERTEX, proven_by="model inputConfig", job="a batch"),
    _endpoint("batch", "/model-invocation-job", _AWS, proven_by="modelId inputDataConfig", job="a batch"),
    _endpoint(
        "video",
        "/v1/videos(?:/edits|/extensions|/[^/]+/remix)?",
        requires="prompt",
        proven_by="model prompt",
        job="a video",
    ),
    _endpoint("video", f"{_GOOGLE}:predictLongRunning", _GEMINI, proven_by="instances", job="a video"),
    _endpoint(
        "invocation",
        "/async-invoke",
        _AWS,
        requires="modelId",
        proven_by="modelInput",
        job="an asynchronous invocation",
    ),
    _endpoint(
        "cache",
        "/cachedContents",
        _GEMINI,
        requires="model",
        proven_by="contents|systemInstruction",
        job="a stored cache",
    ),
)
_ENDPOINTS = {"POST": _POSTS, "GET": (_endpoint(FETCH, _FETCHES),)}

# This one search lets other traffic pass, so every path above must match it too.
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
_PROVIDER_BY_MODEL = (
    (re.compile(r"(?:^|/)(?:gpt-|chatgpt-|o\d)"), "openai"),
    (re.compile(r"(?:^|/)claude-"), "anthropic"),
    (re.compile(r"(?:^|/)gemini-"), _GEMINI),
)
_SHORT_FIELDS = ("model", "stream", "service_tier", "completion_window")

decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_proven_routes: OrderedDict[tuple[object, ...], None] = OrderedDict()


def model_request(http: HttpRequest) -> ModelRequest | None:
    """What an HTTP request asks of a model, or None for all other traffic."""
    host, path = http.host, http.path
    for endpoint in _ENDPOINTS.get(http.method.upper(), ()):
        if found := endpoint.path.search(path):
            break
    else:
        return None
    read = _fields_of(http, (*_SHORT_FIELDS, "input") if endpoint.operation == "speech" else _SHORT_FIELDS)
    if read is not None and not _has_fields(endpoint.requires, read.__contains__):
        return None
    in_path = found.groupdict().get("model")
    fields = {**(read or {}), **({"model": in_path} if in_path else {})}
    model = label(_text(fields.get("model")))
    route = host, http.port, path, model
    # A seller has free endpoints with such paths too, which only the body would tell apart.
    may_be_free = read is None and endpoint.requires and not _VERSIONED.search(path)
    is_certain = (
        (not may_be_free and _is_for_a_seller(host, http.header))
        or (
            endpoint.proven_by
            and _has_fields(endpoint.proven_by, lambda name: name in fields and _is_plausible(name, fields[name]))
        )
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
    """What a WebSocket asks of a model, or None for all other WebSockets."""
    if not (found := _WEBSOCKETS.search(path_and_query)):
        return None
    is_geminis = "google" in found[0]
    if not (is_geminis or _NAMES_A_MODEL.search(path_and_query) or _is_for_a_seller(host, header)):
        return None
    return ModelRequest("connection", host, _GEMINI if is_geminis else "openai", WEBSOCKET, None)


def remember_as_proven(route: tuple[object, ...]) -> None:
    """Note that a model has answered on this route, so that budgets may stop the next such request."""
    keep_latest(_proven_routes, route, None, _MAX_PROVEN_ROUTES)


def is_sellers_host(host: str) -> bool:
    return seller_at(host) is not None and not _SHARED_HOSTS.search(host)


def header_reader(headers: Any) -> Callable[[str], object]:
    """A look-up by lower-case name in headers as a caller may give them: a mapping, pairs, or None."""
    pairs = list(headers.items() if hasattr(headers, "items") else headers if isinstance(headers, list | tuple) else ())
    return lambda wanted: next((value for name, value in pairs if str(name).lower() == wanted), None)


def _is_for_a_seller(host: str, header: Callable[[str], object]) -> bool:
    """True if a request goes to a seller's host, or comes from a seller's SDK."""
    return bool(
        _SDKS.search(str(header("user-agent")))
        or header("anthropic-version")
        or _SIGNED_FOR_BEDROCK in str(header("authorization"))
        or is_sellers_host(host)
    )


def _has_fields(names: tuple[str, ...], is_there: Callable[[str], bool]) -> bool:
    return all(any(map(is_there, either.split("|"))) for either in names)


def _is_plausible(name: str, value: Any) -> bool:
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


def _fields_of(http: HttpRequest, wanted: tuple[str, ...]) -> Mapping[str, Any] | None:
    """The body's fields, or None if it cannot be read.

    Only wanted values are decoded, so a long prompt costs little.
    """
    body = http.body
    if body is None or isinstance(body, Mapping):
        return body
    if isinstance(body, bytes | bytearray) and body.startswith(b"--"):
        return {name.decode(): value.decode(errors="replace") for name, value in _FORM_FIELD.findall(body)}
    try:
        fields: dict[str, Any] = decode_fields(body)
        return fields | {name: msgspec.json.decode(fields[name]) for name in wanted if name in fields}
    except (ValueError, RecursionError):
        start = body[:64] if isinstance(body, str) else body[:64].decode("utf-8-sig", errors="replace")
        may_be_an_object = start.lstrip().startswith("{") or http.header("content-encoding")
        return None if may_be_an_object else {}


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _provider(endpoint: _Endpoint, host: str, path: str, model: str | None) -> str:
    """The provider to record. The ledger prefers a host that it knows, and a proxy serves any maker's models."""
    if "/publishers/" in path or "/locations/" in path:
        return _VERTEX
    if host.startswith("bedrock"):
        return _AWS
    if endpoint.provider not in ("openai", "anthropic"):
        return endpoint.provider
    return next((maker for pattern, maker in _PROVIDER_BY_MODEL if pattern.search(model or "")), endpoint.provider)
