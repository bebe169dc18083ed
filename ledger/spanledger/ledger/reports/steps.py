"""The steps of some tasks. The `usage_rows` view gives the same in SQL."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, select

from spanledger.ledger.dialects.values import total
from spanledger.ledger.store.bulk import select_in
from spanledger.ledger.store.schema import calls, messages, steps

_STEPS = (
    select(
        *(steps.c[name] for name in ("task", "step_index", "role", "name", "tool_call_id")),
        messages.c.content,
        messages.c.tool_calls,
        *(calls.c[name] for name in ("input_tokens", "output_tokens", "cached_input_tokens", "reasoning_tokens")),
        calls.c.finish_reason,
        calls.c.name.label("model_name"),
    )
    .outerjoin(messages, (messages.c.trace == steps.c.trace) & (messages.c.digest == steps.c.digest))
    .outerjoin(calls, (calls.c.task == steps.c.task) & (calls.c.call_index == steps.c.call_index))
    .order_by(steps.c.task, steps.c.step_index)
)


def steps_of(connection: Connection, task_keys: Iterable[int]) -> dict[int, list[dict[str, Any]]]:
    found: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for task, index, role, name, call_id, content, tool_calls, *figures in select_in(
        connection, _STEPS, steps.c.task, task_keys
    ):
        step = {"step_index": index, "role": role}
        if role == "tool":
            step.update(name=name, tool_call_id=call_id, content_preview=content)
        else:
            step["content"] = content
        if role == "ai":
            input_tokens, output_tokens, cached, reasoning, finish_reason, model_name = figures
            step.update(
                input_tokens=input_tokens,
                output_tokens=output_tokens,
                total_tokens=total(input_tokens, output_tokens),
                cached_input_tokens=cached,
                reasoning_tokens=reasoning,
                finish_reason=finish_reason,
                model_name=model_name,
                tool_calls=json.loads(tool_calls) if tool_calls else [],
            )
        found[task].append(step)
    return found
