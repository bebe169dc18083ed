"""The sellers' endpoints, as data. An endpoint is counted, is a job that leaves a gap, or is free.

The paths are those of the sellers' SDKs, and `tests/meter/test_sdk_endpoints.py` fails on one that is missing here.
What is billed is from the sellers' price lists. A path is a pattern for the end of a request's path, in which `/*` is
one segment and `/**` is any number of them.
"""

import re
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from spanledger.ledger.dialects.producers.conventions import FETCH

GEMINI, VERTEX, AWS, OLLAMA = "gcp.gemini", "gcp.vertex_ai", "aws.bedrock", "ollama"


class AnswerFormat(Enum):
    MODEL = auto()
    """One model's response, in any of the forms that the ledger reads."""
    OLLAMA = auto()
    XAI_GRPC = auto()
    ASSISTANTS_RUN = auto()
    HOSTED_WORK = auto()
    """News of work that the seller runs, which may state the usage of many model calls."""
    BATCH_STATUS = auto()
    """The status of a batch, or a list of them. Gemini's may hold the results."""
    BATCH_RESULTS = auto()
    FILE = auto()
    """A file of any kind, which may turn out to be a batch's results."""
    UNKNOWN = auto()
    """The answer of an endpoint that is not in this table, which may state a usage as a model's response does."""


class Endpoint(NamedTuple):
    operation: str
    path: re.Pattern[str]
    provider: str
    method: str
    requires: tuple[str, ...]
    """The body's fields without which a request is something else, even on a seller's host. `a|b` means either."""
    proven_by: tuple[str, ...]
    """The body's fields that prove, on any host, that a request goes to a model."""
    job: str | None
    """What the request starts, such as "a batch", if not all that is billed for it can be read."""
    answer: AnswerFormat


def _pattern(path: str) -> re.Pattern[str]:
    return re.compile(f"(?:{path})/?$".replace("/**", "(?:/.*)?").replace("/*", "/[^/]+"))


def _counted(
    operation: str,
    path: str,
    provider: str = "openai",
    *,
    method: str = "POST",
    requires: str = "",
    proven_by: str = "",
    job: str | None = None,
    answer: AnswerFormat = AnswerFormat.MODEL,
) -> Endpoint:
    fields = tuple(requires.split()), tuple(proven_by.split())
    return Endpoint(operation, _pattern(path), provider, method, *fields, job, answer)


def _job(job: str, path: str, provider: str = "openai", *, operation: str = "job", **details: str) -> Endpoint:
    return _counted(operation, path, provider, job=job, answer=AnswerFormat.MODEL, **details)


def _hosted(job: str | None, path: str, provider: str = "openai", **details: str) -> Endpoint:
    """An endpoint that starts hosted work or, without a `job`, only reports on it."""
    return _counted("job" if job else FETCH, path, provider, job=job, answer=AnswerFormat.HOSTED_WORK, **details)


# Endpoints that are billed, or that bring the usage of one that is. The first that fits a request wins.

_AZURE = r"/openai/deployments/(?P<model>[^/]+)"
_GOOGLE = r"/(?:models|tunedModels|endpoints)/(?P<model>[^/:]+)"
_PUBLISHED = r"/(?:publishers/*|v1(?:beta|alpha))/models/(?P<model>(?!count-tokens)[^/:]+)"
_RESPONSE_INPUT = "input|prompt|previous_response_id|conversation|instructions"
_STORED_RESPONSE = r"/(?:responses/resp_[^/]+|v1\w*(?:/projects/.+)?/interactions/*)"
_WORK = "(?P<work>[^/]+)"
_OF_A_SESSION = "(?:/events|/events/stream|/turns|/turns/*|(?P<thread>/threads)/*/(?:events|stream))?"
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
_RUN = AnswerFormat.ASSISTANTS_RUN

_MODELS = (
    *(
        _counted(kind, _AZURE + path, "azure.ai.openai", proven_by=proven_by)
        for kind, path, _, proven_by in _OPENAI_ENDPOINTS
    ),
    *(
        _counted(kind, path, requires=requires, proven_by=proven_by)
        for kind, path, requires, proven_by in _OPENAI_ENDPOINTS
    ),
    _counted("chat", "/messages", "anthropic", requires="model messages", proven_by="model messages"),
    _counted("generate_content", f"{_GOOGLE}:(?:generateContent|streamGenerateContent)", GEMINI, proven_by="contents"),
    _counted("embeddings", f"{_GOOGLE}:(?:embedContent|batchEmbedContents)", GEMINI, proven_by="content|requests"),
    _counted("chat", f"{_PUBLISHED}:(?:rawPredict|streamRawPredict)", VERTEX, proven_by="messages"),
    _counted("image_generation", f"{_PUBLISHED}:predict", GEMINI, proven_by="instances"),
    _counted(
        "generate_content",
        r"/v1\w*(?:/projects/.+)?/interactions",
        GEMINI,
        requires="model|agent input",
        proven_by="model input",
    ),
    _counted(
        "chat",
        "/model/(?P<model>.+)/(?:converse|converse-stream|invoke|invoke-with-response-stream)",
        AWS,
        proven_by="messages|inputText",
    ),
    _counted("guardrail", "/guardrail/.+/version/*/apply", AWS),
    _counted("chat", r"/v1\w*(?:/projects/.+)?/decisions", requires="model", proven_by="model questions"),
    _counted("chat", "/v1/agents/completions", requires="messages", proven_by="agent_id messages"),
    _counted("chat", "/v2/chat", requires="model", proven_by="model messages"),
    _counted("chat", "/v1/ocr", requires="model", proven_by="model document"),
    _counted("embeddings", "/v[12]/embed", requires="model", proven_by="model texts|inputs|images"),
    _counted("rerank", "/v[12]/rerank", requires="model", proven_by="model query documents"),
    _counted("chat", "/ai/run/(?P<model>@.+)", "cloudflare"),
    _counted("chat", "/api/chat", OLLAMA, requires="model messages", answer=AnswerFormat.OLLAMA),
    _counted("text_completion", "/api/generate", OLLAMA, requires="model prompt", answer=AnswerFormat.OLLAMA),
    _counted("embeddings", "/api/embed(?:dings)?", OLLAMA, requires="model input|prompt", answer=AnswerFormat.OLLAMA),
    _counted(FETCH, _STORED_RESPONSE, method="GET"),
    _counted(FETCH, f"{_STORED_RESPONSE}/cancel"),
)
_HOSTED_WORK = (
    _counted("chat", f"/threads/(?:runs|[^/]+/runs(?:/{_WORK}/submit_tool_outputs)?)", answer=_RUN),
    _counted(FETCH, "/threads/*/runs(?:/*)?", method="GET", answer=_RUN),
    _counted(FETCH, "/threads/*/runs/*/cancel", answer=_RUN),
    _hosted("a hosted agent's session", f"/agents/sessions(?:/{_WORK}/events)?"),
    _hosted("a hosted agent's session", f"/v1/sessions(?:/{_WORK}/events)?", "anthropic"),
    _hosted("a dream", "/v1/dreams", "anthropic"),
    _hosted("an evaluation", "/evals/*/runs"),
    _hosted(None, f"/(?:agents/sessions|evals/*/runs)(?:/{_WORK}{_OF_A_SESSION})?", method="GET"),
    _hosted(None, f"/v1/(?:sessions|dreams)(?:/{_WORK}{_OF_A_SESSION})?", "anthropic", method="GET"),
    _hosted(None, f"/v1/(?:sessions|dreams)/{_WORK}/(?:archive|cancel)", "anthropic"),
    _hosted("a hosted agent", "/agents/*/agentAliases/*/sessions/*/text|/harnesses/invoke", AWS),
    _hosted("a hosted agent", "/agents/*", AWS, requires="foundationModel"),
)
_submits_a_batch = partial(_counted, "batch", job="a batch", answer=AnswerFormat.BATCH_STATUS)
_reads_a_batch = partial(_counted, FETCH, method="GET", answer=AnswerFormat.BATCH_STATUS)
_BATCHES = (
    _submits_a_batch("/v1/messages/batches", "anthropic", proven_by="requests"),
    _reads_a_batch("/v1/messages/batches(?:/*)?", "anthropic"),
    _reads_a_batch("/v1/messages/batches/*/cancel", "anthropic", method="POST"),
    _reads_a_batch(f"/v1/messages/batches/{_WORK}/results", "anthropic", answer=AnswerFormat.BATCH_RESULTS),
    _submits_a_batch(f"{_GOOGLE}:(?:batchGenerateContent|asyncBatchEmbedContent)", GEMINI, proven_by="batch"),
    _reads_a_batch("/v1(?:beta|alpha)/batches(?:/*)?", GEMINI),
    _reads_a_batch(f"/files/{_WORK}:download", GEMINI, answer=AnswerFormat.FILE),
    *(
        endpoint
        for start, provider in ((r"/(?<!beta/)openai", "azure.ai.openai"), ("", "openai"))
        for endpoint in (
            _submits_a_batch(
                f"{start}/batches", provider, requires="input_file_id", proven_by="endpoint completion_window"
            ),
            _reads_a_batch(f"{start}/batches(?:/*)?", provider),
            _reads_a_batch(f"{start}/batches/*/cancel", provider, method="POST"),
            _reads_a_batch(f"{start}/files/{_WORK}/content", provider, answer=AnswerFormat.FILE),
        )
    ),
)
_JOBS = (
    _job("a batch", "/locations/*/batchPredictionJobs", VERTEX, operation="batch", proven_by="model inputConfig"),
    _job("a batch", "/model-invocation-job", AWS, operation="batch", proven_by="modelId inputDataConfig"),
    _job(
        "a video",
        "/v1/videos(?:/edits|/extensions|/*/remix)?",
        operation="video",
        requires="prompt",
        proven_by="model prompt",
    ),
    _job("a video", f"{_GOOGLE}:predictLongRunning", GEMINI, operation="video", proven_by="instances"),
    _job("an asynchronous invocation", "/async-invoke", AWS, operation="invocation", proven_by="modelId modelInput"),
    _job(
        "a stored cache",
        "/cachedContents",
        GEMINI,
        operation="cache",
        requires="model",
        proven_by="contents|systemInstruction",
    ),
    # OpenAI and Anthropic
    _job("fine-tuning", "/fine_tuning/jobs(?:/*/resume)?", proven_by="model training_file"),
    _job("a grader", "/fine_tuning/alpha/graders/run"),
    _job("a container", "/containers"),
    _job("a container", "/agents/environments"),
    _job("a scheduled agent", "/agents/automations(?:/*/(?:invocations|resume))?"),
    _job("a scheduled agent", "/v1/deployments(?:/*/(?:run|unpause))?", "anthropic"),
    _job("a realtime call", "/realtime/calls(?:/*/accept)?"),
    _job("a realtime call", "/live/sessions(?:/*/(?:accept|fork))?"),
    # Google
    _job("fine-tuning", "/tun(?:edModels|ingJobs(?::validateReinforcementTuningReward)?)", GEMINI),
    _job("indexing a file", "/fileSearchStores/*:(?:importFile|uploadToFileSearchStore)", GEMINI),
    _job("a scheduled agent", r"/v1\w*(?:/projects/.+)?/triggers(?:/*/executions)?", GEMINI),
    _job("a new voice", r"/v1(?:beta|alpha)\w*(?:/projects/.+)?/voices", GEMINI),
    _job("a deployed model", "/endpoints/*:(?:predict|rawPredict|streamRawPredict)", VERTEX),
    _job("a hosted agent", "/reasoningEngines/*:(?:query|streamQuery)", VERTEX),
    # Bedrock
    _job("a realtime call", "/model/.+/invoke-with-bidirectional-stream", AWS),
    _job("a guardrail's checks", "/guardrail-checks/invoke", AWS),
    _job("fine-tuning", "/model-customization-jobs", AWS),
    _job("a deployed model", "/(?:provisioned-model-throughput|marketplace-model/endpoints)", AWS),
    _job("an evaluation", "/evaluation(?:-jobs|s/evaluate/*|s/batch-evaluate)", AWS),
    _job("an evaluation", "/(?:ab-tests|online-evaluation-configs/create|recommendations|datasets/*/generations)", AWS),
    _job("an optimization", "/(?:optimize-prompt|advanced-prompt-optimization-jobs)", AWS),
    _job("an optimization", "/invokeBlueprintOptimizationAsync", AWS),
    _job("work on a policy", "/automated-reasoning-policies/.+/build-workflows/*/(?:start|test-workflows)", AWS),
    _job("work on a policy", "/policy-engines/*/policy-generations", AWS),
    _job("a flow", "/flows/.+/aliases/*(?:/executions)?", AWS),
    _job("retrieval", "/(?:retrieveAndGenerate(?:Stream)?|agenticRetrieveStream|generateQuery|rerank)", AWS),
    _job("retrieval", "/(?:(?:knowledgebases|memories)/.+/retrieve|registry-records/search)", AWS),
    _job("indexing", "/knowledgebases/*/datasources/*/(?:documents|ingestionjobs)", AWS, method="PUT"),
    _job("indexing", "/data-automation-libraries/.+/library-ingestion-jobs", AWS, method="PUT"),
    _job("data automation", "/(?<!./)", AWS, requires="inputConfiguration"),  # this API has no paths
    _job("a hosted agent", "/runtimes/.+/(?:invocations|commands)", AWS),
    _job("a hosted tool", "/(?:browsers/*/sessions|code-interpreters/*/tools|web-search/*)/invoke", AWS),
    _job("a hosted tool", "/(?:browsers|code-interpreters)/*/sessions/start", AWS, method="PUT"),
    _job(
        "an agent's memory",
        "/memories/.+/(?:events|ingest|extractionJobs/start|memoryRecords/batch(?:Create|Update))",
        AWS,
    ),
    _job("a payment", "/payments/(?:processPayment|(?:authorize|capture|initiate)PaymentIntent)", AWS),
)
BILLED = (*_MODELS, *_HOSTED_WORK, *_BATCHES, *_JOBS)

READS_BY_NAME = re.compile("/memories/.+/actor/")
"""AgentCore's reads whose path ends in a name of the user's, which may look like any billed endpoint."""
INTERRUPTS = ("user.interrupt", "agent.session.input.cancel", "agent.session.input.clear_outcome")
"""The events that only stop a hosted agent, and so are free."""


# The POSTs that cost nothing, by the sellers at which that is known. Storage that is billed by the day counts as free.

_ENDING_VERBS = "cancel|stop|pause|interrupt|abort|archive|hangup|reject|delete"
_FREE_METHOD = (  # the start of a method's name, over gRPC or after a path's colon. xAI bills a bare `Search`
    f"(?i:(?:batch|streaming)?(?:{_ENDING_VERBS}|remove|undeploy|update|get|list|read|fetch|lookup|find|search(?=.)"
    "|wait|count|computeTokens|setIam|testIam))(?![a-z])"
)
_FREE_RESOURCE = "(?i:files?|permissions?|metadata(?:Stores)?|tensorboards?)"
_STORED_AGENTS = r"/v1\w*/agents(?:/[^/]*[\d_][^/]*)?"  # an agent's id, and not the name of a new endpoint

_FREE_ANYWHERE = (
    f"[/:](?:{_ENDING_VERBS}|batch-delete|batchDelete|list)",
    r"[/:](?:count[_-]tokens(?::rawPredict)?|countTokens|computeTokens|(?:de)?tokenize(?:-text)?|tokenizer)",
    "/responses/input_tokens|/tokenizers/estimate-token-count",
    "/files(?:/upload|:register)?|/uploads(?:/*/(?:parts|complete))?",
    "/oauth2?/**|/(?:auth/keys(?:/code)?|keys|api[_-]?[kK]eys|check-api-key|auth_tokens|client_secrets)",
    "/webhook(?:s|_endpoints)/**|/v1/(?:traces(?:/ingest)?|logs|metrics)",
    "/moderations|/datasets(?:/*:(?:upload|validateUpload))?",
)
_FREE_AT_OPENAI = (
    _STORED_AGENTS,
    "/(?:content_provenance_checks|videos/characters|audio/voices|audio/voice_consents(?:/*)?)",
    "/(?:organization|vaults|skills|vector_stores)/**|/projects/*(?:/(?:groups|users)/*)?/roles(?:/*)?",
    "/(?:assistants|evals|conversations|chat/completions)(?:/*)?|/conversations/*/items",
    "/threads(?:/*(?:/messages(?:/*)?|/runs/*)?)?",
    "/agents(?:/*/versions)?|/agents/(?:automations|sessions)/*|/agents/environments/templates(?:/*)?",
    "/agents/(?:history|memory)_stores/**",
    "/fine_tuning/(?:alpha/graders/validate|checkpoints/*/permissions)",
    "/(?:chatkit/sessions|realtime/(?:transcription_)?sessions)|/(?:realtime/calls|live/sessions)/*/refer",
    "/connections/*/getConnectionWithCredentials",
)
_FREE_AT_ANTHROPIC = (
    _STORED_AGENTS,
    "/v1/(?:organizations|compliance|environments|memory_stores|skills|tunnels|user_profiles|vaults)/**",
    "/v1/(?:deployments/*|sessions/*(?:/resources(?:/*)?)?)",
    "^/api/**",
)
_FREE_AT_GOOGLE = (
    rf":{_FREE_METHOD}\w*|/{_FREE_RESOURCE}/**|{_STORED_AGENTS}",
    "/(?:fileSearchStores|corpora|environments|credentials|agents|agents/templates)",
)
_FREE_AT_BEDROCK = (
    "^/|/(?:listTagsForResource|tagResource|untagResource|tags/.+|resource-policy|use-case-for-model-access)",
    "^/(?:projects|guardrails|inference-profiles|prompt-routers|trusted-access-programs|custom-models)/**",
    "^/(?:(?:create|delete)-foundation-model-agreement|model-(?:copy|import)-jobs|model-customization/.+)",
    "^/marketplace-model/endpoints/.+/registration|^/automated-reasoning-policies(?:/.+/(?:test-cases|versions))?",
    "^/agents(?:/*(?:/agentaliases|/agentversions/**)?)?|^/flows(?:/*(?:/aliases|/versions)?)?",
    "^/knowledgebases(?:/*/(?:datasources|vpcconfigurations)/**)?|^/(?:prompts|retrievalinstructions|sessions)/**",
    "^/(?:blueprints|data-automation-(?:libraries|projects)|getBlueprintOptimizationStatus)/**",
    "^/(?:identities|payments|gateways|registries|datasets|evaluators|configuration-bundles|capacity-providers)/**",
    "^/(?:browsers|browser-profiles|code-interpreters|agent-insight-stores|online-evaluation-configs)",
    "^/runtimes(?:/.+/(?:stopruntimesession|runtime-endpoints|versions))?|^/harnesses(?:/*/endpoints)?",
    "^/memories(?:/create|/.+/(?:actors|actor/.+|extractionJobs|memoryRecords))?|^/policy-engines(?:/*/policies)?",
)
FREE = {
    seller: _pattern("|".join(paths))
    for seller, paths in {
        None: _FREE_ANYWHERE,
        "openai": _FREE_AT_OPENAI,
        "azure": _FREE_AT_OPENAI,
        "anthropic": _FREE_AT_ANTHROPIC,
        "google": _FREE_AT_GOOGLE,
        "aws": _FREE_AT_BEDROCK,
        "mistral": (_STORED_AGENTS, "/v1/libraries(?:/*)?"),  # adding a document is billed
        "fireworks": (rf":{_FREE_METHOD}\w*",),
        "github-copilot": ("^/mcp/**",),  # GitHub's own tools, which call no model
        "cursor": ("^/teams/**",),
    }.items()
}


# gRPC. A method of these packages that is neither counted nor free is a job.

GRPC_PACKAGES = {"/xai_api.": "x_ai", "/google.ai.generativelanguage.": GEMINI, "/google.cloud.aiplatform.": VERTEX}
GRPC_COUNTED = {
    **dict.fromkeys(("GetCompletion", "GetCompletionChunk"), ("chat", AnswerFormat.XAI_GRPC)),
    **dict.fromkeys(("GenerateContent", "StreamGenerateContent"), ("generate_content", AnswerFormat.MODEL)),
}
GRPC_FREE = re.compile(rf"/{_FREE_METHOD}|/CreateBatch$|\.(?:Auth|Tokenize|{_FREE_RESOURCE})(?:Service)?/")
