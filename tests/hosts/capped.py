"""A web service and a Celery application that ask the model for customers, and know nothing of budgets' figures."""

import os
import sys
from pathlib import Path

sys.modules["langchain_core"] = None  # as if it were not installed, which saves each process seconds

from celery import Celery  # noqa: E402
from fastapi import FastAPI, Response  # noqa: E402
from openai import AsyncOpenAI, OpenAI  # noqa: E402

from spanledger.instrumentation import BudgetExceeded, instrument, task  # noqa: E402

instrument(None if "SPANLEDGER_ENDPOINT" in os.environ else os.environ["SPANLEDGER_DATABASE"])
asgi, jobs = FastAPI(), Celery(broker="filesystem://")
QUEUE = Path(os.environ["QUEUE"])
folders = {"data_folder_in": QUEUE, "data_folder_out": QUEUE / "new", "control_folder": QUEUE / "control"}
jobs.conf.broker_transport_options = {name: str(path) for name, path in folders.items()} | {"polling_interval": 0.02}
jobs.conf.worker_enable_remote_control = False
jobs.conf.worker_prefetch_multiplier = 0
client, async_client = OpenAI(max_retries=0), AsyncOpenAI(max_retries=0)


def question(customer, host):
    return {"model": "gpt-5-mini", "messages": [{"role": "user", "content": f"{customer} {host}"}]}


@asgi.get("/ready")
async def ready():
    return os.getpid()


@asgi.post("/ask/{customer}")
async def ask(customer: str):
    try:
        with task(tags={"customer": customer}):
            await async_client.chat.completions.create(**question(customer, "web"))
    except BudgetExceeded:
        return Response(status_code=402)


@asgi.post("/later/{customer}")
def later(customer: str):
    job.delay(customer)
    for message in (QUEUE / "new").iterdir():  # this broker would let a worker read a message that is half written
        message.rename(QUEUE / message.name)


@jobs.task(name="job", throws=(BudgetExceeded,))
def job(customer):
    with task(tags={"customer": customer}):
        client.chat.completions.create(**question(customer, "job"))
