"""Which HTTP requests go to a model, and what they ask for.

Other services have paths like a model's. So a path only makes a candidate, and evidence makes it certain: an SDK's
header, a seller's host, the body's fields or a listed model. Without any of those, the answer decides.
On a seller's own API, a POST that the table does not know is taken to be billed.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from spanledger.instrumentation._meter import endpoint_table as table
from spanledger.instrumentation._meter.endpoint_table import AWS, GEMINI, OLLAMA, VERTEX, AnswerFormat, Endpoint
from spanledger.instrumentation._requests.parts import decoded, split_body
from spanledger.instrumentation._shared.runtime import keep_latest
from spanledger.ledger.dialects.producers.conventions import FETCH, MODEL_OPERATIONS
from spanledger.ledger.dialects.producers.meter import WEBSOCKET
from spanledger.ledger.dialects.values import dig, mappings
from spanledger.ledger.pricing.addresses import seller_of
from spanledger.ledger.pricing.catalogue import is_listed
from spanledger.ledger.pricing.sellers import (
    GUARDRAILS,
    SUBSCRIPTION_ADDRESS,
    SUBSCRIPTION_TIER,
    VERTEX_LOCATION,
)
from spanledger.ledger.text import label

RequestBody = bytes | bytearray | str | Mapping[str, Any] | None
"""A request's body as it is sent, or the fields that it is made of. None if reading it would use it up."""

_MAX_PROVEN_ROUTES = 1_024
_MAX_SEGMENTS_NAMED = 10
_OLLAMA_PORT = 11434
_GUARDRAIL_HEADER = "x-amzn-bedrock-guardrailidentifier"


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
    answer: AnswerFormat = AnswerFormat.MODEL
    work_id: str | None = None
    """The id of the hosted session or run that the request is about, if its path has one."""
    is_of_a_thread: bool = False
    """True if it reads one thread of a session, which may be a subagent's."""
    is_free: bool = False
    """True if the request only fetches or cancels, so that no budget stops it."""
    has_guardrail: bool = False
    region: str | None = None
    """Vertex AI's location, where a gateway's host hides it."""
    port: int | None = None
    fields: Mapping[str, Any] | None = None
    """The body's fields, most of them undecoded. None if it cannot be read."""

    @property
    def is_certain(self) -> bool:
        return self.unproven_route is None

    @property
    def asks_one_model(self) -> bool:
        return self.operation in MODEL_OPERATIONS and self.answer in (AnswerFormat.MODEL, AnswerFormat.OLLAMA)


def _any_path_of(endpoints: list[Endpoint]) -> re.Pattern[str]:
    """One pattern for all these paths. They all begin with a slash, which keeps a search quick."""
    return re.compile("|".join(re.sub(r"\?P<\w+>", "?:", one.path.pattern) for one in endpoints))


_BY_METHOD = {method: [one for one in table.BILLED if one.method == method] for method in ("POST", "GET", "PUT")}
_ANY_PATH = {method: _any_path_of(endpoints) for method, endpoints in _BY_METHOD.items()}
_KNOWN_WORDS = frozenset(re.findall(r"[A-Za-z][\w-]+", " ".join(one.pattern for one in _ANY_PATH.values())))
_VERSION = re.compile(r"v\d(?:(?:alpha|beta)\d?)?")
_WORD = re.compile(r"[a-z]{2,20}(?:[A-Z_-][a-z]{1,20}){0,3}")
_WEBSOCKETS = re.compile(r"/(?:v1|openai)/(?:realtime|responses|live/sessions)\b|/ws/google\.[\w./]+Bidi")
_NAMES_A_MODEL = re.compile(r"/realtime[\w/]*\?(?:.*&)?(?:model=|deployment=|intent=transcription|call_id=rtc_)")
_SDKS = re.compile(r"(?:Async)?(?:(?:Azure)?OpenAI|Anthropic|Groq|Together|Cerebras)\w*/|litellm/|google-genai-sdk/")
_SIGNED_FOR_BEDROCK = re.compile(r"/bedrock[\w-]*/aws4_request")
_ROLES = ("user", "system", "developer", "assistant", "tool", "function")
_KEYS_OF_ITEMS = {"instances": ("prompt", "content", "image"), "requests": ("params", "content")}
_FORM_FIELD = re.compile(rb'; name="(\w{1,40})"(?:; filename[^\r\n]*)?\r\n(?:[^\r\n]+\r\n)*\r\n([^\r\n]{0,256})')
_PROVIDER_BY_MODEL = (
    (re.compile(r"(?:^|/)(?:gpt-|chatgpt-|o\d)"), "openai"),
    (re.compile(r"(?:^|/)claude-"), "anthropic"),
    (re.compile(r"(?:^|/)gemini-"), GEMINI),
)
_SHORT_FIELDS = ("model", "stream", "service_tier", "completion_window", "foundationModel")

decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_last_split: tuple[object, dict[str, Any]] = None, {}
_proven_routes: OrderedDict[tuple[object, ...], None] = OrderedDict()


def may_go_to_a_model(method: str, host: str, path: str) -> bool:
    """The quick test that lets other traffic pass."""
    paths = _ANY_PATH.get(method)
    return bool(paths and (paths.search(path) or (method == "POST" and seller_of(host, path))))


def model_request(http: HttpRequest) -> ModelRequest | None:
    """What an HTTP request asks of a model, or None if it is free or goes to no model."""
    if table.READS_BY_NAME.search(http.path):
        return None
    for endpoint in _BY_METHOD.get(http.method, ()):
        if (found := endpoint.path.search(http.path)) and (request := _request_to(endpoint, found, http)):
            return None if request.job and request.work_id and _only_interrupts(http) else request
    if http.method != "POST" or not (seller := seller_of(http.host, http.path)) or is_free(seller, http.path):
        return None
    job = f"an unknown endpoint (POST {http.host}{_without_ids(http.path, new_words_of=http.host)})"
    model = _model_in(_fields_of(http, ("model",)) or {})
    tier = SUBSCRIPTION_TIER if SUBSCRIPTION_ADDRESS.match(http.host + http.path) else None
    return ModelRequest("job", http.host, seller, job, model, tier=tier, answer=AnswerFormat.UNKNOWN, port=http.port)


def is_free(seller: str | None, path: str) -> bool:
    """True if a POST to this path is known to cost nothing, provided that it fits no billed endpoint."""
    return any(table.FREE[one].search(path) for one in (None, seller) if one in table.FREE)


def _request_to(endpoint: Endpoint, found: re.Match[str], http: HttpRequest) -> ModelRequest | None:
    """The request, or None if it only has a path like this endpoint's."""
    host, path = http.host, http.path
    is_sellers = _is_for_the_seller_of(endpoint, http)
    answer_may_prove = not endpoint.job and endpoint.answer in (AnswerFormat.MODEL, AnswerFormat.OLLAMA)
    if not (is_sellers or endpoint.proven_by or answer_may_prove):
        return None
    read = _fields_of(http, (*_SHORT_FIELDS, "input") if endpoint.operation == "speech" else _SHORT_FIELDS)
    if read and endpoint.provider == OLLAMA:  # with an empty prompt, it only loads or unloads the model
        read = {name: value for name, value in read.items() if name == "stream" or value}
    if read is not None and not _has_fields(endpoint.requires, read.__contains__):
        return None
    if read is None and endpoint.requires and any(paths.search(path) for paths in table.FREE.values()):
        is_sellers = False  # only the body would tell this endpoint from a free one
    in_path = found.groupdict().get("model")
    fields = {**(read or {}), **({"model": in_path} if in_path else {})}
    model = GUARDRAILS if endpoint.operation == "guardrail" else _model_in(fields)
    route = host, http.port, path, model
    is_certain = is_sellers or route in _proven_routes or _body_proves(endpoint, fields, model)
    if not (is_certain or answer_may_prove):
        return None
    operation = "embeddings" if in_path and "embed" in in_path and not endpoint.job else endpoint.operation
    provider = _provider(endpoint, host, path, model)
    location = VERTEX_LOCATION.search(path) if provider == VERTEX else None
    spoken = _text(fields.get("input")) if operation == "speech" else None
    window = _text(fields.get("completion_window"))
    tier = f"completion_window_{window}" if window else _text(fields.get("service_tier"))
    return ModelRequest(
        operation,
        host,
        provider,
        endpoint.job and f"{endpoint.job} ({http.method} {_without_ids(found[0])})",
        model,
        streamed=fields.get("stream", endpoint.provider == OLLAMA and operation != "embeddings") in (True, "true")
        or "stream" in path.rpartition("/")[2],
        tier=SUBSCRIPTION_TIER if SUBSCRIPTION_ADDRESS.match(host + path) else label(tier),
        characters=None if spoken is None else len(spoken),
        unproven_route=None if is_certain else route,
        answer=endpoint.answer,
        work_id=found.groupdict().get("work"),
        is_of_a_thread=bool(found.groupdict().get("thread")),
        is_free=operation == FETCH,
        region=location[0] if location and not seller_of(host, path) else None,
        has_guardrail=provider == AWS and bool("guardrailConfig" in fields or http.header(_GUARDRAIL_HEADER)),
        port=http.port,
        fields=read,
    )


def model_connection(host: str, port: int, path_and_query: str, header: Callable[[str], object]) -> ModelRequest | None:
    """What a WebSocket asks of a model, or None for all other WebSockets."""
    if not (found := _WEBSOCKETS.search(path_and_query)):
        return None
    is_geminis = "google" in found[0]
    if not (is_geminis or _NAMES_A_MODEL.search(path_and_query) or _is_for_a_seller(host, found[0], header)):
        return None
    return ModelRequest("connection", host, GEMINI if is_geminis else "openai", WEBSOCKET, None, port=port)


def remember_as_proven(route: tuple[object, ...]) -> None:
    """Note that a model has answered on this route, so that budgets may stop the next such request."""
    keep_latest(_proven_routes, route, None, _MAX_PROVEN_ROUTES)


def header_reader(headers: Any) -> Callable[[str], object]:
    """A look-up by lower-case name in headers as a caller may give them: a mapping, pairs, or None."""
    pairs = list(headers.items() if hasattr(headers, "items") else headers if isinstance(headers, list | tuple) else ())
    return lambda wanted: next((value for name, value in pairs if str(name).lower() == wanted), None)


def _is_for_a_seller(host: str, path: str, header: Callable[[str], object]) -> bool:
    """True if a request goes to a seller's host, or comes from a seller's SDK."""
    return bool(
        _SDKS.search(str(header("user-agent")))
        or header("anthropic-version")
        or header("openai-beta")
        or _SIGNED_FOR_BEDROCK.search(str(header("authorization")))
        or seller_of(host, path)
    )


def _is_for_the_seller_of(endpoint: Endpoint, http: HttpRequest) -> bool:
    """Ollama's and Bedrock's paths are so plain that another seller's SDK is no evidence for them."""
    host, path, header = http.host, http.path, http.header
    if endpoint.provider == OLLAMA:
        return http.port == _OLLAMA_PORT or host == "ollama.com" or "ollama" in str(header("user-agent"))
    if endpoint.provider == AWS and not endpoint.proven_by:
        authorization = str(header("authorization"))
        has_api_key = "Bearer " in authorization and "botocore" in str(header("user-agent")).lower()
        return bool(has_api_key or _SIGNED_FOR_BEDROCK.search(authorization) or seller_of(host, path) == "aws")
    return _is_for_a_seller(host, path, header)


def _body_proves(endpoint: Endpoint, fields: Mapping[str, Any], model: str | None) -> bool:
    return bool(endpoint.proven_by) and (
        _has_fields(endpoint.proven_by, lambda name: name in fields and _is_plausible(name, fields[name]))
        or bool(model and is_listed(model))
    )


def _only_interrupts(http: HttpRequest) -> bool:
    events = mappings((_fields_of(http, ("events",)) or {}).get("events"))
    return bool(events) and all(event.get("type") in table.INTERRUPTS for event in events)


def _without_ids(path: str, new_words_of: str | None = None) -> str:
    """The path with `*` for each segment that may be an id or a user's text.

    Given the host of an unknown endpoint, words that the table lacks are kept where only an API's own names can be.
    """
    named: list[str] = []
    for segment in path.split("/")[1 : _MAX_SEGMENTS_NAMED + 1]:
        name, _, verb = segment.partition(":")
        names_a_resource = all(_VERSION.fullmatch(one) or one == "api" for one in named) or named[-2:-1] == [
            "locations"
        ]
        is_new = new_words_of and names_a_resource and _WORD.fullmatch(name)
        is_new_verb = (new_words_of or "").endswith(".googleapis.com") and _WORD.fullmatch(verb)
        name = name if not name or name in _KNOWN_WORDS or _VERSION.fullmatch(name) or is_new else "*"
        named.append(f"{name}:{verb}" if verb in _KNOWN_WORDS or is_new_verb else name)
    return f"/{'/'.join(named)}"


def _has_fields(names: tuple[str, ...], is_there: Callable[[str], bool]) -> bool:
    return all(any(map(is_there, either.split("|"))) for either in names)


def _is_plausible(name: str, value: Any) -> bool:
    """Whether a field holds what a model's API has there. A list is judged by its first item."""
    if name == "model":
        return isinstance(value, str)
    if name != "messages" and name not in _KEYS_OF_ITEMS:
        return True
    try:
        if not value:
            return isinstance(value, list)
        first = decode_fields(value[0]) if isinstance(value[0], msgspec.Raw) else value[0]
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
        fields = _split(body)
        return fields | {name: decoded(fields[name]) for name in wanted if name in fields}
    except (ValueError, RecursionError):
        start = body[:64] if isinstance(body, str) else body[:64].decode("utf-8-sig", errors="replace")
        may_be_an_object = start.lstrip().startswith("{") or http.header("content-encoding")
        return None if may_be_an_object else {}


def _split(body: bytes | bytearray | str) -> dict[str, Any]:
    """Splits a body once, although up to three hooks see it in a row."""
    global _last_split
    last_body, fields = _last_split
    if body is not last_body:
        fields = split_body(bytes(body) if isinstance(body, bytearray) else body)
        _last_split = None if isinstance(body, bytearray) else body, fields
    return fields


def forget_last_body() -> None:
    global _last_split
    _last_split = None, {}


def _model_in(fields: Mapping[str, Any]) -> str | None:
    named = dig(fields, "model", "bedrockModelConfig", "modelId") or fields.get("model")
    return label(_text(named or fields.get("foundationModel")))


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _provider(endpoint: Endpoint, host: str, path: str, model: str | None) -> str:
    """The provider to record. The ledger prefers a host that it knows, and a proxy serves any maker's models."""
    if "/publishers/" in path or "/locations/" in path:
        return VERTEX
    if host.startswith("bedrock"):
        return AWS
    if endpoint.provider not in ("openai", "anthropic"):
        return endpoint.provider
    return next((maker for pattern, maker in _PROVIDER_BY_MODEL if pattern.search(model or "")), endpoint.provider)
