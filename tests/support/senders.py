"""One request, apart from any wire format, and the ways to send it through each seller's real SDK."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.support.caching_provider import READ_FILE, Reply
from tests.support.clients import KEY, anthropic_at, bedrock_at, gemini_at, openai_at


class Message(NamedTuple):
    role: str
    """One of user, assistant, call and result."""
    text: str = ""
    call_id: str = ""
    arguments: dict | None = None


@dataclass
class Draft:
    model: str
    system: str
    tools: list[dict]
    """Each has a name, a description and parameters."""
    messages: list[Message]
    marks: tuple[str, ...] = ()
    """Where a seller with markers gets them: at the end of the "prefix", on the "last" message, or "automatic"."""
    lifetime: str | None = None
    settings: dict = field(default_factory=dict)
    streamed: bool = False
    asks_diagnostics: bool = False
    previous_id: str | None = None
    """That of the last answer in this conversation."""


# Each function takes the provider's address, and returns one that sends a draft and returns (answer's id, reply).


def _openai_settings(draft):
    if not draft.model.startswith("gpt-5.6"):
        return draft.settings | ({"prompt_cache_retention": draft.lifetime} if draft.lifetime else {})
    # The implicit breakpoint is this seller's marker on the last message.
    options = {} if {"last", "automatic"} & {*draft.marks} else {"mode": "explicit"}
    options |= {"ttl": draft.lifetime} if draft.lifetime else {}
    options |= {"comparison_response_id": draft.previous_id} if draft.asks_diagnostics and draft.previous_id else {}
    return draft.settings | ({"prompt_cache_options": options} if options else {})


def _openai_system(draft, kind):
    if draft.model.startswith("gpt-5.6") and "prefix" in draft.marks:
        return [{"type": kind, "text": draft.system, "prompt_cache_breakpoint": {"mode": "explicit"}}]
    return draft.system


def _chat_request(draft):
    def render(message):
        if message.role == "call":
            function = {"name": READ_FILE, "arguments": json.dumps(message.arguments)}
            call = {"id": message.call_id, "type": "function", "function": function}
            return {"role": "assistant", "content": None, "tool_calls": [call]}
        if message.role == "result":
            return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
        return {"role": message.role, "content": message.text}

    messages = [{"role": "system", "content": _openai_system(draft, "text")}, *map(render, draft.messages)]
    tools = {"tools": [{"type": "function", "function": tool} for tool in draft.tools]} if draft.tools else {}
    return {"messages": messages, **tools, **_openai_settings(draft)}


def chat(url):
    completions = openai_at(url).chat.completions

    def send(draft):
        request = {"model": draft.model, **_chat_request(draft)}
        if draft.streamed:
            answer, *_ = completions.create(**request, stream=True, stream_options={"include_usage": True})
            message = answer.choices[0].delta
        else:
            answer = completions.create(**request)
            message = answer.choices[0].message
        for call in message.tool_calls or ():
            return answer.id, Reply("", call.id, json.loads(call.function.arguments))
        return answer.id, Reply(message.content)

    return send


def responses(url, *, chained=False):
    client = openai_at(url)

    def render(message):
        if message.role == "call":
            call = {"call_id": message.call_id, "name": READ_FILE, "arguments": json.dumps(message.arguments)}
            return {"type": "function_call", **call}
        if message.role == "result":
            return {"type": "function_call_output", "call_id": message.call_id, "output": message.text}
        return {"role": message.role, "content": message.text}

    def send(draft):
        request, items = _openai_settings(draft), [*map(render, draft.messages)]
        if effort := request.pop("reasoning_effort", None):
            request["reasoning"] = {"effort": effort}
        if draft.tools:
            request["tools"] = [{"type": "function", **tool} for tool in draft.tools]
        if isinstance(system := _openai_system(draft, "input_text"), str):
            request["instructions"] = system
        else:
            items.insert(0, {"role": "developer", "content": system})
        if chained and draft.previous_id:
            request["previous_response_id"], items = draft.previous_id, items[-1:]
        answer = client.responses.create(model=draft.model, input=items, stream=draft.streamed, **request)
        answer = list(answer)[-1].response if draft.streamed else answer
        (item,) = answer.output
        if item.type == "function_call":
            return answer.id, Reply("", item.call_id, json.loads(item.arguments))
        return answer.id, Reply(answer.output_text)

    return send


def chained_responses(url):
    return responses(url, chained=True)


def _anthropic_request(draft):
    marker = {"cache_control": {"type": "ephemeral"} | ({"ttl": draft.lifetime} if draft.lifetime else {})}

    def render(message, is_marked):
        if message.role == "call":
            role, block = (
                "assistant",
                {"type": "tool_use", "id": message.call_id, "name": READ_FILE, "input": message.arguments},
            )
        elif message.role == "result":
            role, block = "user", {"type": "tool_result", "tool_use_id": message.call_id, "content": message.text}
        elif is_marked:
            role, block = message.role, {"type": "text", "text": message.text}
        else:
            return {"role": message.role, "content": message.text}
        return {"role": role, "content": [block | marker if is_marked else block]}

    *earlier, last = draft.messages
    request = {
        "system": [{"type": "text", "text": draft.system, **marker}] if "prefix" in draft.marks else draft.system,
        "messages": [*(render(message, False) for message in earlier), render(last, "last" in draft.marks)],
    }
    if draft.tools:
        request["tools"] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in draft.tools
        ]
    if draft.asks_diagnostics:
        request["diagnostics"] = {"previous_message_id": draft.previous_id}
    return request | draft.settings | (marker if "automatic" in draft.marks else {})


def anthropic(url):
    messages = anthropic_at(url).messages

    def send(draft):
        request = {"model": draft.model, "max_tokens": 16000, **_anthropic_request(draft)}
        if draft.streamed:
            with messages.stream(**request) as stream:
                answer = stream.get_final_message()
        else:
            answer = messages.create(**request)
        (block,) = answer.content
        return answer.id, Reply("", block.id, block.input) if block.type == "tool_use" else Reply(block.text)

    return send


def converse(url):
    client = bedrock_at(url)

    def render(message):
        if message.role == "call":
            call = {"toolUseId": message.call_id, "name": READ_FILE, "input": message.arguments}
            return {"role": "assistant", "content": [{"toolUse": call}]}
        if message.role == "result":
            result = {"toolUseId": message.call_id, "content": [{"text": message.text}]}
            return {"role": "user", "content": [{"toolResult": result}]}
        return {"role": message.role, "content": [{"text": message.text}]}

    def send(draft):
        point = [{"cachePoint": {"type": "default"} | ({"ttl": draft.lifetime} if draft.lifetime else {})}]
        request = {"system": [{"text": draft.system}, *point * ("prefix" in draft.marks)]}
        request["messages"] = [*map(render, draft.messages)]
        request["messages"][-1]["content"] += point * ("last" in draft.marks)
        specs = [
            {"name": tool["name"], "description": tool["description"], "inputSchema": {"json": tool["parameters"]}}
            for tool in draft.tools
        ]
        request |= {"toolConfig": {"tools": [{"toolSpec": spec} for spec in specs]}} if specs else {}
        request |= {"additionalModelRequestFields": draft.settings} if draft.settings else {}
        (block,) = client.converse(modelId=draft.model, **request)["output"]["message"]["content"]
        call = block.get("toolUse")
        return None, Reply("", call["toolUseId"], call["input"]) if call else Reply(block["text"])

    return send


def gemini(url):
    client = gemini_at(url)

    def render(message):
        if message.role == "call":
            return {"role": "model", "parts": [{"function_call": {"name": READ_FILE, "args": message.arguments}}]}
        if message.role == "result":
            result = {"name": READ_FILE, "response": {"output": message.text}}
            return {"role": "user", "parts": [{"function_response": result}]}
        return {"role": message.role.replace("assistant", "model"), "parts": [{"text": message.text}]}

    def send(draft):
        config = {"system_instruction": draft.system, "automatic_function_calling": {"disable": True}}
        config |= {"tools": [{"function_declarations": draft.tools}]} if draft.tools else {}
        request = {"model": draft.model, "contents": [*map(render, draft.messages)], "config": config}
        if draft.streamed:
            (answer,) = client.models.generate_content_stream(**request)
        else:
            answer = client.models.generate_content(**request)
        for call in answer.function_calls or ():
            return answer.response_id, Reply("", "unnamed", call.args)
        return answer.response_id, Reply(answer.text)

    return send


def _ask_langchain(model, draft, messages, request):
    if draft.streamed:
        first, *others = model.stream(messages, **request)
        answer = sum(others, first)
    else:
        answer = model.invoke(messages, **request)
    for call in answer.tool_calls:
        return answer.id, Reply("", call["id"], call["args"])
    return answer.id, Reply(str(answer.text))


def chat_openai(url):
    from langchain_openai import ChatOpenAI

    def send(draft):
        options = {"base_url": f"{url}/v1", "api_key": KEY, "stream_usage": True, "use_responses_api": False}
        request = _chat_request(draft)
        return _ask_langchain(ChatOpenAI(model=draft.model, **options), draft, request.pop("messages"), request)

    return send


def chat_anthropic(url):
    from langchain_anthropic import ChatAnthropic

    def send(draft):
        request = _anthropic_request(draft)
        messages = [{"role": "system", "content": request.pop("system")}, *request.pop("messages")]
        model = ChatAnthropic(model=draft.model, base_url=url, api_key=KEY, max_tokens=16000)
        return _ask_langchain(model, draft, messages, request)

    return send
