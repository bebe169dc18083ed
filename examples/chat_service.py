"""A chat service that caps each customer, and knows what each customer, user and conversation costs.

    spanledger budgets set --each tag:customer --max-cost 50 --per month
    uvicorn examples.chat_service:app
    curl -N localhost:8000/chats/7 -H 'X-User: ada' -H 'X-Customer: acme' --json '{"text": "Is there any oolong?"}'
    spanledger usage --by tag:customer --by user
    spanledger budgets show

The lines marked "spanledger" add the ledger, which is SPANLEDGER_DATABASE or spanledger.db.
The model is reached with OPENAI_API_KEY and, if it is not OpenAI's own, OPENAI_BASE_URL.
"""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from email.utils import format_datetime
from typing import Annotated

from fastapi import BackgroundTasks, Body, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse
from openai import AsyncOpenAI

from spanledger.instrumentation import BudgetExceeded, balance, instrument, session, task

MODEL = "gpt-5-mini"
MAX_COST_OF_A_CHAT = 0.50

instrument()  # spanledger
app = FastAPI()
client = AsyncOpenAI()
histories: dict[str, list[dict[str, str]]] = defaultdict(list)
titles: dict[str, str] = {}


@app.post("/chats/{number}")
async def chat(
    number: int,
    text: Annotated[str, Body(embed=True)],
    x_user: Annotated[str, Header()],  # a real service takes these two from its authentication
    x_customer: Annotated[str, Header()],
    background: BackgroundTasks,
) -> StreamingResponse:
    chat_id = f"{x_customer}/{x_user}/{number}"
    history, question = histories[chat_id], {"role": "user", "content": text}
    # spanledger: the stream and the background task run after these blocks are left, and still belong to them.
    with (
        session(chat_id, user=x_user, tags={"customer": x_customer}, max_cost=MAX_COST_OF_A_CHAT),
        task(tags={"feature": "chat"}),
    ):
        # Asking here, and not in `relay`, lets an error become a status before the answer begins.
        stream = await client.chat.completions.create(
            model=MODEL, messages=[*history, question], stream=True, stream_options={"include_usage": True}
        )
        if not history:
            background.add_task(give_title, chat_id, text)

        async def relay() -> AsyncIterator[str]:
            words = []
            async with stream:
                async for chunk in stream:
                    if chunk.choices and (word := chunk.choices[0].delta.content):
                        words.append(word)
                        yield word
            history.extend([question, {"role": "assistant", "content": "".join(words)}])

        return StreamingResponse(relay(), media_type="text/plain")


async def give_title(chat_id: str, text: str) -> None:
    request = {"role": "user", "content": f"Give this a title: {text}"}
    with suppress(BudgetExceeded):  # spanledger: the answer may have used up the budget, and has been sent
        answer = await client.chat.completions.create(model=MODEL, messages=[request])
        titles[chat_id] = answer.choices[0].message.content


@app.get("/balance")  # spanledger
async def remaining(x_customer: Annotated[str, Header()]) -> dict[str, object]:
    found = balance(tags={"customer": x_customer})
    return {"remaining_usd": found and found.remaining_usd, "resets_at": found and found.resets_at}


@app.exception_handler(BudgetExceeded)  # spanledger
def out_of_budget(request: Request, error: BudgetExceeded) -> JSONResponse:
    if error.resets_at is None:
        return JSONResponse({"detail": "This chat has used up its budget.", "resets_at": None}, status_code=402)
    body = {"detail": "Your budget is used up.", "resets_at": error.resets_at.isoformat()}
    return JSONResponse(body, status_code=402, headers={"Retry-After": format_datetime(error.resets_at, usegmt=True)})
