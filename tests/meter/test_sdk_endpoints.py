"""Every endpoint of the installed SDKs is counted, is a job, or is known to be free.

When this fails, a seller has a new endpoint. Look up whether it is billed, and add it to the meter's endpoint table.
GET and DELETE are free by their method.
"""

import re
from pathlib import Path

import anthropic
import botocore.session
import openai
import pytest
from google import genai

from spanledger.instrumentation._meter.endpoint_table import BILLED
from spanledger.instrumentation._meter.endpoints import HttpRequest, is_free, may_go_to_a_model, model_request
from spanledger.ledger.pricing.addresses import seller_of

BODY = {name.split("|")[0]: "x" for endpoint in BILLED for name in endpoint.requires}
VERTEX = "us-central1-aiplatform.googleapis.com", "/v1beta1/projects/p1/locations/us-central1"
GEMINI = "generativelanguage.googleapis.com", "/v1beta"


def class_of(method, host, template, body=BODY):
    path = re.sub(r"\{(\w+)\+?\}", lambda found: "resp_1" if "response" in found[1] else "id1", template.split("?")[0])
    request = model_request(HttpRequest(method, host, None, path, {}.get, body))
    if request is None:
        return "free" if method != "POST" or is_free(seller_of(host, path), path) else None
    assert may_go_to_a_model(method, host, path)
    if request.job:
        return None if request.job.startswith("an unknown endpoint") else "job"
    return "free" if request.is_free else "counted"


def sources(package, folder=""):
    return [path.read_text() for path in (Path(package.__file__).parent / folder).rglob("*.py")]


def posts_of(sdk):
    """The SDKs of OpenAI and Anthropic are generated alike."""
    path = r'\(\s*(?:path_template\(\s*)?f?"([^"]+)"'
    found = set()
    for text in sources(sdk, "resources"):
        posts = re.findall(rf"self\._post{path}", text)
        assert len(posts) == text.count("self._post("), "a path is written in a new way"
        found |= {*posts, *re.findall(rf'self\._get_api_list{path}(?:(?!def ).)*?method="post"', text, re.DOTALL)}
    return found


@pytest.mark.parametrize(
    ("sdk", "host", "base"), [(openai, "api.openai.com", "/v1"), (anthropic, "api.anthropic.com", "")]
)
def test_openai_and_anthropic(sdk, host, base):
    def body_for(path):  # a thread's message has no model
        return {} if path.startswith("/threads") else BODY

    classes = {path: class_of("POST", host, base + path, body_for(path)) for path in posts_of(sdk)}
    assert len(classes) > 80
    assert [path for path, kind in classes.items() if kind is None] == []
    assert {kind for path, kind in classes.items() if re.search(r"/(cancel|archive|pause|stop)\b", path)} == {"free"}


def googles_posts():
    for path in Path(genai.__file__).parent.glob("*.py"):
        for function in path.read_text().split(" def "):
            if re.search(r"request(?:_streamed)?\(\s*'post'", function):
                yield from re.findall(r"(?:path|endpoint_url) = \(?\s*f?'(?!\{path\})([^']+)'", function)
    for text in sources(genai, "_gaos"):
        yield from re.findall(r'method="POST",\s*path="/(?:upload/)?\{api_version\}/([^"]+)"', text)


@pytest.mark.parametrize(("host", "base", "model"), [(*GEMINI, "models/m1"), (*VERTEX, "publishers/google/models/m1")])
def test_google(host, base, model):
    names = {"{model}": model, "{file_search_store_name}": "fileSearchStores/s1", "{parent}/": "", "{{": "{", "}}": "}"}
    paths = {re.sub("|".join(map(re.escape, names)), lambda found: names[found[0]], one) for one in googles_posts()}
    assert {f"{model}:generateContent", "interactions", "tuningJobs"} < paths
    if host == GEMINI[0]:
        paths.remove("batchPredictionJobs")  # only Vertex has it
    assert [path for path in paths if class_of("POST", host, f"{base}/{path}") is None] == []


# Any other operation whose name says that it does work must be billed.
FREE_DESPITE_ITS_NAME = re.compile(r"StartTrustedAccessProgram\w+")


def test_bedrock():
    session, classes = botocore.session.get_session(), {}
    for name in (name for name in session.get_available_services() if name.startswith("bedrock")):
        service = session.get_service_model(name)
        host = f"{service.endpoint_prefix}.us-east-1.amazonaws.com"
        for operation in map(service.operation_model, service.operation_names):
            body = dict.fromkeys(getattr(operation.input_shape, "members", ()), "x")
            classes[name, operation.name] = class_of(operation.http["method"], host, operation.http["requestUri"], body)

    def wrong(words, allowed):
        named = {key: kind for key, kind in classes.items() if re.match(words, key[1])}
        return [key for key, kind in named.items() if kind not in allowed and not FREE_DESPITE_ITS_NAME.match(key[1])]

    assert len(classes) > 400
    assert wrong("", ("free", "job", "counted")) == []
    assert wrong("(?:Batch)?(?:Get|List|Delete|Stop|Cancel|Count|Tag|Untag)", ("free",)) == []
    assert wrong("Invoke|Start|Converse|Apply|Retrieve|Generate|Ingest|Evaluate|Rerank", ("job", "counted")) == []
