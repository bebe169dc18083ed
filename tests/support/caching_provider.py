"""A provider on 127.0.0.1 with each seller's prefix cache, which plays an agent and keeps a bill in dollars.

Its model reads the files that the latest question names, one in each step, and then answers.
"""

import json
import re
import threading
import time
import uuid
from typing import NamedTuple
from urllib.parse import unquote

from tests.support import answers
from tests.support import prefix_caches as caches
from tests.support.prefix_caches import Block, Visit
from tests.support.prose import prose
from tests.support.wire import LONGEST_WAIT_S, Wire, events, whole

READ_FILE = "read_file"
ANSWER_WORDS = 60
_FILE = re.compile(r"files/[\w-]+\.txt")


class Terms(NamedTuple):
    """Rates are in dollars for a million tokens."""

    cache: type
    input: float
    read: float
    output: float
    writes: tuple[tuple[str, float], ...] = ()


_SONNET = 3, 0.3, 15, (("5m", 3.75), ("1h", 6))
# The rates of December 2026. DeepSeek's hold from 10:00 to 01:00 UTC.
MODELS = {
    "claude-sonnet-4-5": Terms(caches.AnthropicCache, *_SONNET),
    "claude-haiku-4-5": Terms(caches.AnthropicCache, 1, 0.1, 5, (("5m", 1.25), ("1h", 2))),
    "global.anthropic.claude-sonnet-4-5-20250929-v1:0": Terms(caches.BedrockCache, *_SONNET),
    "gpt-4.1": Terms(caches.OpenAIAutomaticCache, 2, 0.5, 8),
    "gpt-5-mini": Terms(caches.OpenAIAutomaticCache, 0.25, 0.025, 2),
    "gpt-5.6-terra": Terms(caches.OpenAIBreakpointCache, 2, 0.2, 12, (("30m", 2.5), ("12h", 5))),
    "gemini-2.5-flash": Terms(caches.GeminiCache, 0.3, 0.03, 2.5),
    "deepseek-v4-pro": Terms(caches.DeepSeekCache, 0.66, 0.022, 1.98),
}


class Reply(NamedTuple):
    """Either text, or a call of the tool that reads a file."""

    text: str = ""
    call_id: str = ""
    arguments: dict | None = None

    @property
    def block(self):
        if self.call_id:
            return Block("call", f"{self.call_id} {READ_FILE} {json.dumps(self.arguments)}")
        return Block("assistant", self.text)


class Charge(NamedTuple):
    model: str
    visit: Visit
    reply: Reply

    @property
    def output(self):
        return len(self.reply.block.tokens)

    @property
    def cost_usd(self):
        terms, visit = MODELS[self.model], self.visit
        writes = sum(tokens * dict(terms.writes)[lifetime] for lifetime, tokens in visit.written.items())
        return (visit.plain * terms.input + visit.read * terms.read + writes + self.output * terms.output) / 1e6


def play_agent(prompt):
    wanted, done = [], 0
    for block in prompt.blocks:
        if block.role == "user" and (named := _FILE.findall(block.text)):
            wanted, done = named, 0
        done += block.role == "call"
    if done < len(wanted):
        arguments = {"path": wanted[done], "encoding": "utf-8", "limit": 2000}
        return Reply(call_id=f"call_{uuid.uuid4().hex[:20]}", arguments=arguments)
    return Reply(prose(f"answer to {prompt.blocks[-1].text[-200:]}", ANSWER_WORDS))


def _chat(charge, streamed):
    visit, reply = charge.visit, charge.reply
    usage = {"prompt_tokens": visit.total, "completion_tokens": charge.output}
    usage |= {"total_tokens": visit.total + charge.output, "prompt_tokens_details": {"cached_tokens": visit.read}}
    if MODELS[charge.model].writes:
        usage["prompt_tokens_details"]["cache_write_tokens"] = visit.all_written
    if MODELS[charge.model].cache is caches.DeepSeekCache:
        usage |= {"prompt_cache_hit_tokens": visit.read, "prompt_cache_miss_tokens": visit.plain}
    message = {"role": "assistant", "content": reply.text or None}
    if reply.call_id:
        function = {"name": READ_FILE, "arguments": json.dumps(reply.arguments)}
        message["tool_calls"] = [{"index": 0, "id": reply.call_id, "type": "function", "function": function}]
    choice = {"index": 0, "finish_reason": "tool_calls" if reply.call_id else "stop"}
    body = answers.chat(charge.model, created=int(time.time()))
    if not streamed:
        return whole(body | {"choices": [choice | {"message": message}], "usage": usage})
    head = body | {"object": "chat.completion.chunk", "usage": None}
    choices = [choice | {"delta": message, "finish_reason": None}, choice | {"delta": {}}]
    return events([*(head | {"choices": [one]} for one in choices), head | {"choices": [], "usage": usage}], done=True)


def _response(charge, streamed, **fields):
    visit, reply = charge.visit, charge.reply
    body = answers.response(charge.model, tool=reply.call_id and READ_FILE, created_at=int(time.time()), **fields)
    (item,) = body["output"]
    if reply.call_id:
        item |= {"call_id": reply.call_id, "arguments": json.dumps(reply.arguments)}
    else:
        item["content"][0]["text"] = reply.text
    details = {"cached_tokens": visit.read, "cache_write_tokens": visit.all_written}
    if MODELS[charge.model].writes:
        details["cache_write_tokens_details"] = {
            f"ttl_{ttl}_tokens": visit.written.get(ttl, 0) for ttl in ("30m", "12h")
        }
    body["usage"] = {
        "input_tokens": visit.total,
        "input_tokens_details": details,
        "output_tokens": charge.output,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": visit.total + charge.output,
    }
    if not streamed:
        return whole(body)
    bodies = [
        {"type": "response.created", "response": body | {"status": "in_progress", "output": [], "usage": None}},
        *({"type": f"response.output_item.{stage}", "output_index": 0, "item": item} for stage in ("added", "done")),
        {"type": "response.completed", "response": body},
    ]
    return events([one | {"sequence_number": number} for number, one in enumerate(bodies)])


def _message(charge, streamed, **fields):
    visit, reply = charge.visit, charge.reply
    body = answers.message(
        charge.model,
        input_tokens=visit.plain,
        cache_read_input_tokens=visit.read,
        cache_creation_input_tokens=visit.all_written,
        cache_creation={f"ephemeral_{ttl}_input_tokens": visit.written.get(ttl, 0) for ttl in ("5m", "1h")},
        output_tokens=charge.output,
    )
    body |= fields | {"stop_reason": "tool_use" if reply.call_id else "end_turn"}
    if reply.call_id:
        empty = {"type": "tool_use", "id": reply.call_id, "name": READ_FILE, "input": {}}
        block = empty | {"input": reply.arguments}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
    else:
        empty, block, delta = (
            {"type": "text", "text": ""},
            {"type": "text", "text": reply.text},
            {"type": "text_delta", "text": reply.text},
        )
    if not streamed:
        return whole(body | {"content": [block]})
    first, opening, piece, *_, closing, last, stop = answers.message_events(body)
    last["delta"]["stop_reason"] = body["stop_reason"]
    return events([first, opening | {"content_block": empty}, piece | {"delta": delta}, closing, last, stop])


def _gemini(charge, streamed):
    visit, reply = charge.visit, charge.reply
    part = {"functionCall": {"name": READ_FILE, "args": reply.arguments}} if reply.call_id else {"text": reply.text}
    counts = {"promptTokenCount": visit.total, "cachedContentTokenCount": visit.read}
    counts |= {"candidatesTokenCount": charge.output, "totalTokenCount": visit.total + charge.output}
    body = answers.gemini(content={"role": "model", "parts": [part]})
    body |= {"modelVersion": charge.model, "usageMetadata": {name: count for name, count in counts.items() if count}}
    return events([body]) if streamed else whole(body)


def _converse(charge):
    visit, reply = charge.visit, charge.reply
    call = {"toolUseId": reply.call_id, "name": READ_FILE, "input": reply.arguments}
    body = answers.converse(
        inputTokens=visit.plain,
        cacheReadInputTokens=visit.read,
        cacheWriteInputTokens=visit.all_written,
        cacheDetails=[{"ttl": lifetime, "inputTokens": tokens} for lifetime, tokens in visit.written.items()],
        outputTokens=charge.output,
        totalTokens=visit.total + charge.output,
    )
    body["output"]["message"]["content"] = [{"toolUse": call} if reply.call_id else {"text": reply.text}]
    body["stopReason"] = "tool_use" if reply.call_id else "end_turn"
    return whole(body, **{"x-amzn-RequestId": str(uuid.uuid4())})


class CachingProvider(Wire):
    """Serves OpenAI's chat and Responses, Anthropic's messages, Gemini, and Bedrock's Converse without streams.

    The first `together` requests get no answer until all of them have arrived, so none reads another's entries.
    """

    def __init__(self):
        super().__init__()
        self.start_over()

    def start_over(self, miss_rate=0.0, together=1):
        """Empties the caches and the bill."""
        self.requests, self.charges = [], []
        self._caches = {model: terms.cache(time.time, miss_rate, 0) for model, terms in MODELS.items()}
        self._lock, self._first_wave = threading.Lock(), threading.Barrier(together)
        self._prompts, self._histories = {}, {}

    @property
    def bill_usd(self):
        return sum(charge.cost_usd for charge in self.charges)

    def answer_to(self, request):
        path, body = unquote(request.path.partition("?")[0]), json.loads(request.body)
        if found := re.search(r"/models/(.+):(generateContent|streamGenerateContent)$", path):
            return _gemini(self._charge(caches.read_gemini(body, found[1])), found[2].startswith("stream"))
        if found := re.search(r"/model/(.+)/converse$", path):
            return _converse(self._charge(caches.read_converse(body, found[1])))
        if path.endswith("/messages"):
            return self._answer_anthropic(body)
        if path.endswith("/responses"):
            return self._answer_responses(body)
        read = caches.read_deepseek if body["model"].startswith("deepseek") else caches.read_openai
        return _chat(self._charge(read(body)), body.get("stream"))

    def _answer_anthropic(self, body):
        prompt, fields = caches.read_anthropic(body), {"id": f"msg_{uuid.uuid4().hex}"}
        if compared := prompt.setting("diagnostics.previous_message_id"):
            fields["diagnostics"] = caches.AnthropicCache.diagnose(self._prompts.get(compared), prompt)
        self._prompts[fields["id"]] = prompt
        return _message(self._charge(prompt), body.get("stream"), **fields)

    def _answer_responses(self, body):
        earlier = self._histories[body["previous_response_id"]] if body.get("previous_response_id") else ()
        prompt, fields = caches.read_openai(body, earlier), {"id": f"resp_{uuid.uuid4().hex}"}
        if compared := prompt.setting("prompt_cache_options.comparison_response_id"):
            diagnostics = caches.OpenAIBreakpointCache.diagnose(self._prompts.get(compared), prompt)
            fields["prompt_cache_diagnostics"] = diagnostics
        charge = self._charge(prompt)
        not_inherited = len(body.get("tools", ())) + bool(body.get("instructions"))
        self._prompts[fields["id"]] = prompt
        self._histories[fields["id"]] = [*prompt.blocks[not_inherited:], charge.reply.block]
        return _response(charge, body.get("stream"), **fields)

    def _charge(self, prompt):
        cache, reply = self._caches[prompt.model], play_agent(prompt)
        with self._lock:
            charge = Charge(prompt.model, cache.look_up(prompt, [reply.block]), reply)
            self.charges.append(charge)
            is_in_first_wave = len(self.charges) <= self._first_wave.parties
        if is_in_first_wave:
            self._first_wave.wait(LONGEST_WAIT_S)
        with self._lock:
            cache.store(charge.visit)
        return charge
