"""Each seller's prompt cache, from its published rules. It shares no code with the diagnosis that it checks.

    cache = AnthropicCache(clock=time.time)
    visit = cache.look_up(read_anthropic(body))  # when the request arrives
    cache.store(visit)                           # when its answer begins

Where a seller publishes no figure, a comment says that ours is a choice.
"""

import bisect
import json
import random
import re
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

MINUTE, HOUR = 60, 3600
LIFETIMES_S = {"5m": 5 * MINUTE, "30m": 30 * MINUTE, "1h": HOUR, "12h": 12 * HOUR}
_PIECE = re.compile(r" ?[A-Za-z]{1,6}| ?\d{1,3}| ?[^A-Za-z\d\s]{1,2}|\s+")


@lru_cache(maxsize=2048)
def tokenise(text):
    return tuple(_PIECE.findall(text))


class Block(NamedTuple):
    role: str
    """One of tools, system, user, assistant, call and result."""
    text: str
    marker: str | None = None
    """The lifetime that a marker on this block asks for."""
    ends_message: bool = True

    @property
    def tokens(self):
        return (f"<{self.role}>", *tokenise(self.text))


@dataclass
class Prompt:
    model: str
    blocks: list[Block]
    body: dict = field(default_factory=dict)

    @cached_property
    def ends(self):
        """How many tokens there are up to the end of each block."""
        return list(accumulate(len(block.tokens) for block in self.blocks))

    @cached_property
    def tokens(self):
        return tuple(token for block in self.blocks for token in block.tokens)

    def settings(self, *paths):
        return json.dumps([self.setting(path) for path in paths], sort_keys=True)

    def setting(self, path):
        value = self.body
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def texts(self, *roles):
        return [block.text for block in self.blocks if block.role in roles]


# Reading each wire format. Markers are no part of a block's text, and a string is one text block.


def _parts(content):
    return [{"text": content}] if isinstance(content, str) else content or []


def _text_of(content):
    return "".join(part.get("text", "") for part in _parts(content))


def _call_text(call_id, name, arguments):
    """The order of the keys is kept, since it matters."""
    return f"{call_id} {name} {arguments if isinstance(arguments, str) else json.dumps(arguments)}"


def read_anthropic(body):
    def lifetime(part):
        return part["cache_control"].get("ttl", "5m") if part.get("cache_control") else None

    def block(role, part):
        if part.get("type") == "tool_use":
            return Block("call", _call_text(part["id"], part["name"], part["input"]), lifetime(part))
        if part.get("type") == "tool_result":
            return Block("result", f"{part['tool_use_id']} {_text_of(part['content'])}", lifetime(part))
        return Block(role, part["text"], lifetime(part))

    blocks = [
        Block("tools", json.dumps({key: tool[key] for key in tool if key != "cache_control"}), lifetime(tool))
        for tool in body.get("tools", ())
        if not tool.get("defer_loading")
    ]
    blocks += [block("system", part) for part in _parts(body.get("system"))]
    blocks += [block(message["role"], part) for message in body["messages"] for part in _parts(message["content"])]
    blocks[-1] = blocks[-1]._replace(marker=blocks[-1].marker or lifetime(body))
    return Prompt(body["model"], blocks, body)


def read_converse(body, model):
    parts = [("tools", part) for part in body.get("toolConfig", {}).get("tools", ())]
    parts += [("system", part) for part in body.get("system", ())]
    parts += [(message["role"], part) for message in body["messages"] for part in message["content"]]
    blocks = []
    for role, part in parts:
        if "cachePoint" in part:
            blocks[-1] = blocks[-1]._replace(marker=part["cachePoint"].get("ttl", "5m"))
        elif call := part.get("toolUse"):
            blocks.append(Block("call", _call_text(call["toolUseId"], call["name"], call["input"])))
        elif result := part.get("toolResult"):
            blocks.append(Block("result", f"{result['toolUseId']} {_text_of(result['content'])}"))
        else:
            blocks.append(Block(role, part["text"] if "text" in part else json.dumps(part)))
    settings = body.get("additionalModelRequestFields", {})
    return Prompt(model, blocks, settings | {"tool_choice": body.get("toolConfig", {}).get("toolChoice")})


def read_openai(body, earlier=()):
    """Reads chat and Responses. `earlier` has the blocks that `previous_response_id` stands for."""
    usual_lifetime = body.get("prompt_cache_options", {}).get("ttl", "30m")

    def blocks_of(role, content, opening=""):
        parts = _parts(content)
        for number, part in enumerate(parts, 1):
            marker = part.get("prompt_cache_breakpoint")
            lifetime = marker.get("ttl", usual_lifetime) if marker else None
            yield Block(role, opening + part["text"], lifetime, ends_message=number == len(parts))

    blocks = [Block("tools", json.dumps(tool)) for tool in body.get("tools", ())]
    blocks += [*blocks_of("system", body.get("instructions")), *earlier]
    items = body.get("messages") or body["input"]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        if item.get("type") == "function_call":
            blocks.append(Block("call", _call_text(item["call_id"], item["name"], item["arguments"])))
        elif call_id := item.get("call_id") or item.get("tool_call_id"):
            blocks += blocks_of("result", item.get("output") or item["content"], f"{call_id} ")
        else:
            blocks += blocks_of(item["role"].replace("developer", "system"), item.get("content") or None)
            blocks += [Block("call", _call_text(call["id"], **call["function"])) for call in item.get("tool_calls", ())]
    return Prompt(body["model"], blocks, body)


def read_deepseek(body):
    """That the system text comes before the tools is a choice."""
    prompt = read_openai(body)
    tools = len(prompt.texts("tools"))
    if prompt.blocks[tools].role == "system":
        prompt.blocks.insert(0, prompt.blocks.pop(tools))
    return prompt


def read_gemini(body, model):
    """That the system text comes before the tools is a choice."""
    blocks = [Block("system", part["text"]) for part in body.get("systemInstruction", {}).get("parts", ())]
    blocks += [
        Block("tools", json.dumps(one)) for tool in body.get("tools", ()) for one in tool["functionDeclarations"]
    ]
    for content in body["contents"]:
        for part in content["parts"]:
            if call := part.get("functionCall"):
                blocks.append(Block("call", _call_text("", call["name"], call["args"])))
            elif result := part.get("functionResponse"):
                blocks.append(Block("result", json.dumps(result)))
            else:
                blocks.append(Block(content["role"].replace("model", "assistant"), part["text"]))
    return Prompt(model, blocks, body)


class Entry(NamedTuple):
    expires_at: float
    lifetime_s: float
    ready_at: float = 0


@dataclass
class Visit:
    """What one request read and wrote, in tokens. `total` includes both."""

    total: int
    read: int = 0
    written: dict[str, int] = field(default_factory=dict)
    """By lifetime, for the sellers that charge for writes."""
    entries: dict[int, Entry] = field(default_factory=dict)

    @property
    def all_written(self):
        return sum(self.written.values())

    @property
    def plain(self):
        return self.total - self.read - self.all_written


class _Cache:
    def __init__(self, clock, miss_rate=0.0, seed=0):
        """At `miss_rate`, a request finds nothing, as if it had reached another machine."""
        self._clock, self._miss_rate, self._random, self._entries = clock, miss_rate, random.Random(seed), {}

    def look_up(self, prompt, answer=()):
        now, misses = self._clock(), self._random.random() < self._miss_rate

        def find(key):
            entry = None if misses else self._entries.get(key)
            return entry if entry and entry.ready_at <= now < entry.expires_at else None

        return self._visit(prompt, answer, now, find)

    def store(self, visit):
        for key, entry in visit.entries.items():
            old = self._entries.get(key)
            if old and old.expires_at > self._clock():
                entry = Entry(
                    max(old.expires_at, entry.expires_at), max(old.lifetime_s, entry.lifetime_s), old.ready_at
                )
            self._entries[key] = entry


def _chain(scope, links):
    """A key for each prefix of `links`."""
    return list(accumulate(links, lambda key, link: hash((key, link)), initial=scope))[1:]


def _writes(prompt, read, breakpoints):
    """Each stretch after the read is paid for at the lifetime of the breakpoint that ends it."""
    written = {}
    for index, lifetime in breakpoints.items():
        if prompt.ends[index] > read:
            written[lifetime] = written.get(lifetime, 0) + prompt.ends[index] - read
            read = prompt.ends[index]
    return written


class AnthropicCache(_Cache):
    LOOK_BACK = 20
    MINIMUMS = (
        (r"(opus|fable|mythos)-5|(sonnet|haiku)-5-5", 512),
        (r"opus-4-7", 2048),
        (r"opus-4-[56]|haiku-4-5", 4096),
        (r"", 1024),
    )
    LOSE_SYSTEM = ("speed", "output_config.format")
    LOSE_MESSAGES = ("tool_choice", "thinking", "output_config.effort")
    shares_positions = True

    def _visit(self, prompt, answer, now, find):
        markers = {index: block.marker for index, block in enumerate(prompt.blocks) if block.marker}
        lifetimes_s = [LIFETIMES_S[lifetime] for lifetime in markers.values()]
        if len(markers) > 4 or lifetimes_s != sorted(lifetimes_s, reverse=True):
            raise ValueError("at most four breakpoints, with the longer lifetimes first")
        minimum = next(size for pattern, size in self.MINIMUMS if re.search(pattern, prompt.model))
        breakpoints = {index: lifetime for index, lifetime in markers.items() if prompt.ends[index] >= minimum}
        keys, positions = self._keys(prompt), self._positions(prompt)
        hits = [
            index
            for index, key in enumerate(keys)
            if any(index <= last and positions[last] - positions[index] < self.LOOK_BACK for last in breakpoints)
            and find(key)
        ]
        read = prompt.ends[hits[-1]] if hits else 0
        kept_s = {index: LIFETIMES_S[lifetime] for index, lifetime in breakpoints.items()}
        kept_s |= {index: find(keys[index]).lifetime_s for index in hits if index == hits[-1] or index in breakpoints}
        entries = {keys[index]: Entry(now + seconds, seconds) for index, seconds in kept_s.items()}
        return Visit(prompt.ends[-1], read, _writes(prompt, read, breakpoints), entries)

    def _keys(self, prompt):
        of_messages = prompt.settings(*self.LOSE_SYSTEM, *self.LOSE_MESSAGES)
        settings = {"tools": "", "system": prompt.settings(*self.LOSE_SYSTEM)}
        return _chain(
            prompt.model, ((one.role, one.text, settings.get(one.role, of_messages)) for one in prompt.blocks)
        )

    def _positions(self, prompt):
        roles = [block.role for block in prompt.blocks]
        shared = ("call", "result") if self.shares_positions else ()
        return list(
            accumulate(int(role != last or role not in shared) for last, role in zip(["", *roles], roles, strict=False))
        )

    @classmethod
    def diagnose(cls, previous, prompt):
        """The `diagnostics` of an answer. None means that nothing diverged."""
        if previous is None:
            return {"cache_miss_reason": {"type": "previous_message_not_found"}}
        kind, missed = _divergence(previous, prompt)
        settings = (*cls.LOSE_SYSTEM, *cls.LOSE_MESSAGES)
        if kind in (None, "messages") and previous.settings(*settings) != prompt.settings(*settings):
            return {"cache_miss_reason": {"type": "unavailable"}}
        return kind and {"cache_miss_reason": {"type": f"{kind}_changed", "cache_missed_input_tokens": missed}}


def _divergence(previous, prompt):
    """The part in which `prompt` first leaves `previous`, and the tokens of `previous` from that block on."""
    if previous.model != prompt.model:
        return "model", previous.ends[-1]
    for index, (old, new) in enumerate(zip(previous.blocks, prompt.blocks, strict=False)):
        if (old.role, old.text) != (new.role, new.text):
            part = next((role for role in ("tools", "system") if role in (old.role, new.role)), "messages")
            return part, previous.ends[-1] - previous.ends[index] + len(old.tokens)
    return None, 0


class BedrockCache(AnthropicCache):
    """Its best-effort caching without markers never hits here."""

    MINIMUMS = ((r"opus-4-7", 4096), *AnthropicCache.MINIMUMS)
    shares_positions = False


# Each setting that separates OpenAI's caches, with its name in the diagnostics.
_OPENAI_BREAKERS = {
    "prompt_cache_key": "prompt_cache_key_changed",
    "parallel_tool_calls": "tools_changed",
    "service_tier": "service_tier_changed",
    **dict.fromkeys(("text.format", "response_format"), "text_format_changed"),
    **dict.fromkeys(("reasoning.effort", "reasoning_effort"), "reasoning_effort_changed"),
    **dict.fromkeys(("text.verbosity", "verbosity"), "verbosity_changed"),
}


class OpenAIBreakpointCache(_Cache):
    """From GPT-5.6. An entry lasts exactly the lifetime that is promised as its least."""

    MINIMUM, LOOK_BACK = 1024, 20

    def _visit(self, prompt, answer, now, find):
        markers = {index: block.marker for index, block in enumerate(prompt.blocks) if block.marker}
        readable = {*list(markers)[:2], *list(markers)[-50:]}
        if prompt.setting("prompt_cache_options.mode") == "explicit":
            breakpoints = dict(list(markers.items())[-4:])
        else:
            opening, endings = self._eligible_endings(prompt.blocks)
            endings = opening + endings
            latest = dict.fromkeys(endings[-1:], prompt.setting("prompt_cache_options.ttl") or "30m")
            breakpoints = latest | dict(list(markers.items())[-3:])
            readable |= {*opening, *endings[-1 - self.LOOK_BACK :]}
        breakpoints = {index: breakpoints[index] for index in sorted(breakpoints) if prompt.ends[index] >= self.MINIMUM}
        scope = prompt.model, prompt.settings(*_OPENAI_BREAKERS)
        keys = _chain(scope, ((block.role, block.text) for block in prompt.blocks))
        last_long = max((index for index, lifetime in breakpoints.items() if lifetime == "12h"), default=-1)
        hits = [
            index
            for index in sorted(readable)
            # An upgrade to 12 hours pays a whole write, so it cannot read a shorter entry.
            if (entry := find(keys[index])) and (index > last_long or entry.lifetime_s == LIFETIMES_S["12h"])
        ]
        read = prompt.ends[hits[-1]] if hits else 0
        kept_s = dict.fromkeys(hits[-1:], LIFETIMES_S["30m"])
        kept_s |= {
            index: LIFETIMES_S["30m" if prompt.ends[index] <= read else ttl] for index, ttl in breakpoints.items()
        }
        entries = {keys[index]: Entry(now + seconds, seconds) for index, seconds in kept_s.items()}
        return Visit(prompt.ends[-1], read, _writes(prompt, read, breakpoints), entries)

    @staticmethod
    def _eligible_endings(blocks):
        roles = [*(block.role for block in blocks), None]
        first_turn = next(index for index, role in enumerate(roles) if role not in ("tools", "system"))
        opening = [first_turn - 1] if roles[first_turn - 1] == "system" else []
        return opening, [
            index
            for index, block in enumerate(blocks)
            if (block.role == "user" and block.ends_message) or (block.role == "result" != roles[index + 1])
        ]

    @staticmethod
    def diagnose(previous, prompt):
        """The `prompt_cache_diagnostics` of an answer."""
        if previous is None:
            return {"type": "comparison_response_not_found"}
        for path, reason in _OPENAI_BREAKERS.items():
            if previous.setting(path) != prompt.setting(path):
                return {"type": "cache_miss", "reason": reason, "cache_missed_tokens": previous.ends[-1]}
        kind, missed = _divergence(previous, prompt)
        reason = f"{kind}_changed" if kind in ("model", "tools") else "input_changed"
        return (
            {"type": "cache_miss", "reason": reason, "cache_missed_tokens": missed} if kind else {"type": "cache_hit"}
        )


class _IntervalCache(_Cache):
    """Keeps every prefix that ends at a fixed interval, unasked and at no charge."""

    def _visit(self, prompt, answer, now, find):
        scope, interval, minimum, lifetime_s = self._terms(prompt)
        ends = range(interval, len(prompt.tokens) + 1, interval)
        keys = _chain(scope, (prompt.tokens[end - interval : end] for end in ends))
        kept = {end: key for end, key in zip(ends, keys, strict=True) if end >= minimum}
        read = max((end for end, key in kept.items() if find(key)), default=0)
        return Visit(
            len(prompt.tokens), read, entries=dict.fromkeys(kept.values(), Entry(now + lifetime_s, lifetime_s))
        )


class OpenAIAutomaticCache(_IntervalCache):
    """Before GPT-5.6. Another `prompt_cache_key` always reaches another machine, and a busy key never overflows."""

    def _terms(self, prompt):
        in_memory = prompt.setting("prompt_cache_retention") == "in_memory"
        interval = 2048 if prompt.model.startswith("gpt-5.5") else 128
        lifetime_s = (7.5 if in_memory else 30) * MINUTE
        return (prompt.model, prompt.settings(*_OPENAI_BREAKERS)), interval, 1024, lifetime_s


class GeminiCache(_IntervalCache):
    """The implicit one. Its blocks of 64 tokens and its 20 idle minutes are choices."""

    def _terms(self, prompt):
        return prompt.model, 64, 2048 if "2.5" in prompt.model else 4096, 20 * MINUTE


def _common_length(first, second):
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class DeepSeekCache(_Cache):
    """Only whole units match. The four figures are choices."""

    INTERVAL, MINIMUM, BUILD_S, LIFETIME_S = 1024, 64, 2, 6 * HOUR

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._sorted_inputs, self._unit_sizes = [], set()

    def _visit(self, prompt, answer, now, find):
        tokens = prompt.tokens
        answered = tokens + tuple(token for block in answer for token in block.tokens)

        def key(size):
            return hash((prompt.model, answered[:size]))

        sizes = sorted((size for size in self._unit_sizes if size <= len(tokens)), reverse=True)
        read = next((size for size in sizes if find(key(size))), 0)
        place = bisect.bisect(self._sorted_inputs, tokens)
        neighbours = self._sorted_inputs[max(place - 1, 0) : place + 1]
        common = max((_common_length(tokens, other) for other in neighbours), default=0)
        self._sorted_inputs.insert(place, tokens)
        units = {read, common, len(tokens), len(answered), *range(0, len(tokens), self.INTERVAL)}
        units = {size for size in units if size >= self.MINIMUM}
        self._unit_sizes |= units
        entry = Entry(now + self.LIFETIME_S, self.LIFETIME_S, ready_at=now + self.BUILD_S)
        return Visit(len(tokens), read, entries=dict.fromkeys(map(key, units), entry))
