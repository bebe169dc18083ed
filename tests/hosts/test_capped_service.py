"""One customer's cap holds across uvicorn's workers and Celery's, through a kill and a restart."""

import json
import time
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from tests.support import answers
from tests.support.budgets import set_budget
from tests.support.programs import PATIENCE_S, Collector, eventually
from tests.support.server import Server, free_port
from tests.support.wire import Wire, whole

pytestmark = [pytest.mark.programs, pytest.mark.alone]

CENT = {"prompt_tokens": 8000, "completion_tokens": 4000, "prompt_tokens_details": {"cached_tokens": 0}}
CAP_CENTS, WEB_WORKERS, JOB_WORKERS = 120, 3, 2
ROUND_S, EXPORT_DELAY_S = 0.2, 0.5


class Service:
    def __init__(self, start, env, log):
        self._port = port = free_port()
        self._log, ready_before = log, log.read_text().count(" ready.")
        web = f"uvicorn tests.hosts.capped:asgi --host 127.0.0.1 --port {port} --workers {WEB_WORKERS}"
        jobs = f"celery --app tests.hosts.capped:jobs worker -c {JOB_WORKERS} --without-mingle --without-gossip -l INFO"
        with log.open("a") as file:
            self._processes = [start(*f"{web} --no-access-log".split(), env=env, stderr=file)]
            self._processes.append(start(*jobs.split(), env=env, stderr=file))
        workers = set()
        eventually(lambda: workers.add(self._worker()) or len(workers - {None}) == WEB_WORKERS)
        eventually(lambda: log.read_text().count(" ready.") > ready_before)

    def _worker(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self._port}/ready").text

    def round(self):
        """Asks for both customers, on the web and as a job. Returns the status of the capped one's request."""
        began, ended = time.monotonic(), self._jobs_ended() + 2
        posts = (f"/{path}/{customer}" for path in ("later", "ask") for customer in ("bolt", "acme"))
        *others, capped = (httpx.post(f"http://127.0.0.1:{self._port}{one}", timeout=PATIENCE_S) for one in posts)
        assert [one.status_code for one in others] == [200] * 3
        eventually(lambda: self._jobs_ended() == ended)
        time.sleep(max(began + ROUND_S - time.monotonic(), 0))
        return capped.status_code

    def _jobs_ended(self):
        return sum(map(self._log.read_text().count, (" succeeded in ", " raised expected: BudgetExceeded")))

    def kill(self):
        for process in self._processes:
            for one in (process, *psutil.Process(process.pid).children(recursive=True)):
                one.kill()


@pytest.mark.parametrize("way", ["directly", "behind the Collector"])
def test_the_providers_bill_stays_within_the_bound(way, start, store, ledger, database, tmp_path):
    def answer(request):
        bill.append((*json.loads(request.body)["messages"][0]["content"].split(), time.monotonic()))
        return whole(answers.chat(usage=CENT))

    def billed(customer):
        return [at for whose, _, at in bill if whose == customer]

    bill, log, lag_s = [], tmp_path / "log", 2
    log.touch()
    (tmp_path / "queue" / "new").mkdir(parents=True)
    set_budget(store, 1000, each="tag:customer")
    set_budget(store, CAP_CENTS / 100, where="tag:customer=acme")
    with ExitStack() as stack:
        wire = stack.enter_context(Wire())
        wire.answer_to = answer
        env = {"OPENAI_BASE_URL": f"{wire.url}/v1", "OPENAI_API_KEY": "none", "QUEUE": str(tmp_path / "queue")}
        if way != "directly":
            tokens = {"SPANLEDGER_FIGURES_TOKEN": "figures", "SPANLEDGER_INGEST_TOKEN": "ingest"}
            server = stack.enter_context(Server(database, env=tokens))
            collector = stack.enter_context(Collector(server.url, env=tokens))
            env |= {"SPANLEDGER_ENDPOINT": server.url, "SPANLEDGER_FIGURES_TOKEN": "figures"}
            env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
            env |= {"OTEL_BSP_SCHEDULE_DELAY": str(int(EXPORT_DELAY_S * 1000))}
            lag_s += EXPORT_DELAY_S

        service = Service(start, env, log)
        statuses = [service.round() for _ in range(CAP_CENTS // 4)]
        service.kill()  # halfway to the cap, with spans under way
        service = Service(start, env, log)
        lost = len(billed("acme")) - round(ledger.budgets("tag:customer=acme").items[0].spent_usd * 100)
        while 402 not in statuses or time.monotonic() - billed("acme")[-1] < lag_s + 1:
            statuses.append(service.round())
            assert len(statuses) < 2 * CAP_CENTS
        before_restart = len(billed("acme"))
        service.kill()
        service = Service(start, env, log)
        assert {service.round() for _ in range(10)} == {402}

    capped, rounds = billed("acme"), len(statuses) + 10
    passed_by = len(capped) - CAP_CENTS
    print(f"The cap was passed by {passed_by} calls. {lost} were lost in the kill.")
    assert len(capped) == before_restart
    # Nothing was stopped until the cap was reached. Each round makes two calls, and the last may have crossed it.
    assert passed_by >= 0
    assert statuses.index(402) >= CAP_CENTS // 2 - 1
    assert passed_by <= 2 * lag_s / ROUND_S
    assert len(billed("bolt")) == 2 * rounds
    assert {host for whose, host, _ in bill if whose == "acme"} == {"web", "job"}
    assert ledger.budgets("tag:customer=acme").items[0].stopped_requests > 0
