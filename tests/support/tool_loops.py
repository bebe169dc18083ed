"""Tool loops on each seller's own SDK, and the scripted answers that ask for tools in each seller's form."""

import asyncio
import json
import uuid
from typing import NamedTuple

import anthropic
import openai
from google.genai import types

from tests.support import answers
from tests.support.clients import anthropic_at, bedrock_at, gemini_at, openai_at
from tests.support.wire import amazon_frames, events, whole

SYSTEM = "You keep a confidential shop."
QUESTION = "How much confidential tea and coffee is left?"
RESULTS = {"stock": "12 confidential tins", "price": "4 confidential euros a tin, " * 3}
_SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
_ARGUMENTS = {"item": "confidential tea"}


class Says(NamedTuple):
    """One answer of the model. Its tokens are those of the bill."""

    text: str = ""
    tools: tuple[str, ...] = ()
    input: int = 1000
    output: int = 100


def _ids(said, prefix):
    return [(f"{prefix}{uuid.uuid4().hex}", name) for name in said.tools]


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def chat_answer(said, streamed):
    usage = {"prompt_tokens": said.input, "completion_tokens": said.output, "total_tokens": said.input + said.output}
    body = answers.chat() | {"usage": usage}
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(_ARGUMENTS)}}
        for id, name in _ids(said, "call_")
    ]
    reason = "tool_calls" if calls else "stop"
    if not streamed:
        message = {"role": "assistant", "content": said.text or None, **({"tool_calls": calls} if calls else {})}
        return whole(body | {"choices": [{"index": 0, "message": message, "finish_reason": reason}]})
    deltas = [{"role": "assistant"}, *({"content": half} for half in _halves(said.text))]
    for index, call in enumerate(calls):
        deltas.append({"tool_calls": [{**call, "index": index, "function": {**call["function"], "arguments": ""}}]})
        pieces = _halves(call["function"]["arguments"])
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces]
    head = body | {"object": "chat.completion.chunk", "usage": None}
    chunks = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
    return events([*chunks, head | {"choices": [], "usage": usage}], done=True)


def responses_answer(said, streamed):
    body = answers.response()
    text = {"type": "output_text", "text": said.text, "annotations": []}
    output = [{"type": "reasoning", "id": f"rs_{uuid.uuid4().hex}", "summary": []}]
    output += [body["output"][0] | {"content": [text]}] * bool(said.text)
    output += [
        {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": name, "arguments": json.dumps(_ARGUMENTS)}
        for id, name in _ids(said, "call_")
    ]
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    counts = {"input_tokens": said.input, "output_tokens": said.output, "total_tokens": said.input + said.output}
    body |= {"output": output, "usage": counts | details}
    if not streamed:
        return whole(body)
    bodies = [{"type": "response.created", "response": body | {"status": "in_progress", "output": [], "usage": None}}]
    for index, item in enumerate(output):
        place = {"item_id": item["id"], "output_index": index, "content_index": 0}
        empty = {name: type(item[name])() for name in ("content", "arguments") if name in item}
        bodies.append({"type": "response.output_item.added", **place, "item": item | empty})
        if item["type"] == "message":
            bodies.append({"type": "response.content_part.added", **place, "part": text | {"text": ""}})
            bodies += [{"type": "response.output_text.delta", **place, "delta": one} for one in _halves(said.text)]
        pieces = _halves(item.get("arguments", ""))
        bodies += [{"type": "response.function_call_arguments.delta", **place, "delta": one} for one in pieces]
        bodies.append({"type": "response.output_item.done", **place, "item": item})
    bodies.append({"type": "response.completed", "response": body})
    return events({**one, "sequence_number": number} for number, one in enumerate(bodies))


def anthropic_answer(said, streamed):
    blocks = [{"type": "text", "text": said.text}] * bool(said.text)
    blocks += [{"type": "tool_use", "id": id, "name": name, "input": _ARGUMENTS} for id, name in _ids(said, "toolu_")]
    body = answers.message(input_tokens=said.input, cache_read_input_tokens=0, output_tokens=said.output)
    body |= {"content": blocks, "stop_reason": "tool_use" if said.tools else "end_turn"}
    if not streamed:
        return whole(body)
    first, *_, last, stop = answers.message_events(body)
    bodies = [first]
    for index, block in enumerate(blocks):
        is_text = block["type"] == "text"
        empty = block | ({"text": ""} if is_text else {"input": {}})
        bodies.append({"type": "content_block_start", "index": index, "content_block": empty})
        for piece in _halves(said.text if is_text else json.dumps(_ARGUMENTS)):
            delta = {"type": "text_delta", "text": piece}
            delta = delta if is_text else {"type": "input_json_delta", "partial_json": piece}
            bodies.append({"type": "content_block_delta", "index": index, "delta": delta})
        bodies.append({"type": "content_block_stop", "index": index})
    return events([*bodies, last | {"delta": {"stop_reason": body["stop_reason"], "stop_sequence": None}}, stop])


def gemini_answer(said, streamed):
    """Its calls have no ids."""
    calls = [{"functionCall": {"name": name, "args": _ARGUMENTS}} for name in said.tools]
    counts = {"promptTokenCount": said.input, "candidatesTokenCount": said.output}
    body = answers.gemini() | {"usageMetadata": counts | {"totalTokenCount": said.input + said.output}}

    def with_parts(parts, **candidate):
        return body | {"candidates": [{"content": {"role": "model", "parts": parts}, **candidate}]}

    if not streamed:
        return whole(with_parts([{"text": said.text}] * bool(said.text) + calls, finishReason="STOP"))
    so_far = {"usageMetadata": {"promptTokenCount": said.input, "totalTokenCount": said.input}}
    pieces = [with_parts([{"text": half}]) | so_far for half in _halves(said.text)]
    return events([*pieces, with_parts(calls or [{"text": ""}], finishReason="STOP")])


def bedrock_answer(said, streamed):
    calls = [{"toolUseId": id, "name": name} for id, name in _ids(said, "tooluse_")]
    blocks = [{"text": said.text}] * bool(said.text) + [{"toolUse": call | {"input": _ARGUMENTS}} for call in calls]
    body = answers.converse(inputTokens=said.input, cacheReadInputTokens=0, outputTokens=said.output)
    body["usage"]["totalTokens"] = said.input + said.output
    body |= {"output": {"message": {"role": "assistant", "content": blocks}}}
    body |= {"stopReason": "tool_use" if calls else "end_turn"}
    if not streamed:
        return whole(body)
    first, *_, last = answers.converse_events(body)
    frames = [("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": one}}) for one in _halves(said.text)]
    frames += [("contentBlockStop", {"contentBlockIndex": 0})] * bool(said.text)
    for index, call in enumerate(calls, 1):
        frames.append(("contentBlockStart", {"contentBlockIndex": index, "start": {"toolUse": call}}))
        for piece in _halves(json.dumps(_ARGUMENTS)):
            frames.append(("contentBlockDelta", {"contentBlockIndex": index, "delta": {"toolUse": {"input": piece}}}))
        frames.append(("contentBlockStop", {"contentBlockIndex": index}))
    return amazon_frames([first, *frames, ("messageStop", {"stopReason": body["stopReason"]}), last])


ANSWERS = {
    "chat": chat_answer,
    "responses": responses_answer,
    "anthropic": anthropic_answer,
    "gemini": gemini_answer,
    "bedrock": bedrock_answer,
}


# Each loop is a generator that pauses before it runs tools, so that two agents can take turns.


def chat_loop(url, streamed, system=SYSTEM, run_tool=RESULTS.get):
    client = openai_at(url, max_retries=1)
    tools = [{"type": "function", "function": {"name": name, "parameters": _SCHEMA}} for name in RESULTS]
    messages = [{"role": "system", "content": system}, {"role": "user", "content": QUESTION}]
    while True:
        request = {"model": "gpt-5-mini", "messages": messages, "tools": tools}
        if streamed:
            with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
                answer = stream.get_final_completion().choices[0].message
        else:
            answer = client.chat.completions.create(**request).choices[0].message
        if not answer.tool_calls:
            return
        yield
        messages.append(answer.model_dump(exclude_none=True))
        for call in answer.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": run_tool(call.function.name)})


def responses_loop(url, streamed, system=SYSTEM, run_tool=RESULTS.get, *, stored=False):
    """Without `stored` history, it puts each call and its result in turn."""
    client, tools = (
        openai_at(url, max_retries=1),
        [{"type": "function", "name": name, "parameters": _SCHEMA} for name in RESULTS],
    )
    request = {"model": "gpt-5-mini", "instructions": system, "tools": tools}
    items = [{"role": "user", "content": QUESTION}]
    while True:
        answer = client.responses.create(**request, input=items, stream=streamed)
        answer = list(answer)[-1].response if streamed else answer
        if answer.output[-1].type != "function_call":
            return
        yield
        if stored:
            items, request["previous_response_id"] = [], answer.id
        for item in answer.output:
            items += [] if stored else [item.model_dump(exclude_none=True)]
            if item.type == "function_call":
                items.append({"type": "function_call_output", "call_id": item.call_id, "output": run_tool(item.name)})


def stored_responses_loop(*arguments, **options):
    return responses_loop(*arguments, **options, stored=True)


def anthropic_loop(url, streamed, system=SYSTEM, run_tool=RESULTS.get):
    """It moves its cache marker to the last message each time."""
    client, tools = anthropic_at(url, max_retries=1), [{"name": name, "input_schema": _SCHEMA} for name in RESULTS]
    messages = [{"role": "user", "content": [{"type": "text", "text": QUESTION}]}]
    while True:
        *earlier, last = messages[-1]["content"]
        marked = {"role": "user", "content": [*earlier, last | {"cache_control": {"type": "ephemeral"}}]}
        request = {"model": "claude-haiku-4-5", "max_tokens": 1000, "system": system, "tools": tools}
        if streamed:
            with client.messages.stream(**request, messages=[*messages[:-1], marked]) as stream:
                answer = stream.get_final_message()
        else:
            answer = client.messages.create(**request, messages=[*messages[:-1], marked])
        if not (calls := [block for block in answer.content if block.type == "tool_use"]):
            return
        yield
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": run_tool(call.name)} for call in calls]
        messages += [{"role": "assistant", "content": answer.content}, {"role": "user", "content": results}]


def gemini_loop(url, streamed, system=SYSTEM, run_tool=RESULTS.get):
    client = gemini_at(url)
    tools = [{"function_declarations": [{"name": name, "parameters": _SCHEMA} for name in RESULTS]}]
    request = {"model": "gemini-2.5-flash", "config": {"system_instruction": system, "tools": tools}}
    contents = [types.UserContent(QUESTION)]
    while True:
        if streamed:
            chunks = list(client.models.generate_content_stream(**request, contents=contents))
        else:
            chunks = [client.models.generate_content(**request, contents=contents)]
        if not (calls := chunks[-1].function_calls):
            return
        yield
        results = [types.Part.from_function_response(name=c.name, response={"result": run_tool(c.name)}) for c in calls]
        contents += [*(chunk.candidates[0].content for chunk in chunks), types.UserContent(results)]


def bedrock_loop(url, streamed, system=SYSTEM, run_tool=RESULTS.get):
    client = bedrock_at(url)
    tools = {"tools": [{"toolSpec": {"name": name, "inputSchema": {"json": _SCHEMA}}} for name in RESULTS]}
    request = {"modelId": "amazon.nova-pro-v1:0", "system": [{"text": system}], "toolConfig": tools}
    messages = [{"role": "user", "content": [{"text": QUESTION}]}]
    while True:
        if streamed:
            stream = client.converse_stream(**request, messages=messages)["stream"]
            starts = [one["contentBlockStart"]["start"] for one in stream if "contentBlockStart" in one]
            blocks = [{"toolUse": start["toolUse"] | {"input": _ARGUMENTS}} for start in starts]
        else:
            blocks = client.converse(**request, messages=messages)["output"]["message"]["content"]
        if not (calls := [block["toolUse"] for block in blocks if "toolUse" in block]):
            return
        yield
        results = [{"toolUseId": call["toolUseId"], "content": [{"text": run_tool(call["name"])}]} for call in calls]
        messages.append({"role": "assistant", "content": blocks})
        messages.append({"role": "user", "content": [{"toolResult": result} for result in results]})


def async_anthropic_loop(url, streamed, system=SYSTEM, run_tool=RESULTS.get):
    """The SDK's own tool runner."""

    def tool_named(name):
        async def tool(item: str) -> str:
            """Looks an item up."""
            return run_tool(name)

        return anthropic.beta_async_tool(tool, name=name)

    async def run():
        runner = anthropic_at(url, anthropic.AsyncAnthropic).beta.messages.tool_runner(
            model="claude-haiku-4-5",
            max_tokens=1000,
            system=system,
            messages=[{"role": "user", "content": QUESTION}],
            tools=list(map(tool_named, RESULTS)),
            stream=streamed,
        )
        await runner.until_done()

    yield asyncio.run(run())


def async_chat_loop(url, streamed, system=SYSTEM, run_tool=RESULTS.get):
    """When it streams, it runs the tools as soon as the model stops, and leaves the stream open."""

    async def run():
        client, streams = openai_at(url, openai.AsyncOpenAI), []
        messages = [{"role": "developer", "content": system}, {"role": "user", "content": QUESTION}]
        while True:
            options = {"stream": True, "stream_options": {"include_usage": True}} if streamed else {}
            answer, calls = await client.chat.completions.create(model="gpt-5-mini", messages=messages, **options), []
            if streamed:
                streams.append(answer)
                while not (choice := (await anext(answer)).choices[0]).finish_reason:
                    calls += [call for call in choice.delta.tool_calls or () if call.id]
            else:
                calls = answer.choices[0].message.tool_calls
            if not calls:
                return [[chunk async for chunk in stream] for stream in streams]
            messages.append({"role": "assistant", "tool_calls": [call.model_dump() for call in calls]})
            messages += [{"role": "tool", "tool_call_id": c.id, "content": run_tool(c.function.name)} for c in calls]

    yield asyncio.run(run())


LOOPS = {
    "chat": ("chat", chat_loop),
    "chat, async": ("chat", async_chat_loop),
    "responses": ("responses", responses_loop),
    "previous_response_id": ("responses", stored_responses_loop),
    "anthropic": ("anthropic", anthropic_loop),
    "anthropic, async": ("anthropic", async_anthropic_loop),
    "gemini": ("gemini", gemini_loop),
    "bedrock": ("bedrock", bedrock_loop),
}
