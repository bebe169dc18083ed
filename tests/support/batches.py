"""Batches at OpenAI, Anthropic and Gemini: their statuses and results, and the calls of each SDK that get them."""

import json
import uuid

from tests.support import answers
from tests.support.wire import Answer, whole

CUSTOM_ID = "ada-lovelace"
ENDED_S, ENDED = 1_798_243_200, "2026-12-26T00:00:00Z"


def jsonl(lines):
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def download(lines, **headers):
    """Each line in two pieces."""
    halves = (half for line in lines for text in [jsonl([line])] for half in (text[:30], text[30:]))
    return Answer(list(halves), "application/octet-stream", headers=headers)


class OpenAiBatch:
    line_usd = answers.GPT_5_MINI / 2

    def __init__(self, bodies=None):
        self.id, self.file = f"batch_{uuid.uuid4().hex}", f"file-{uuid.uuid4().hex}"
        bodies = [answers.chat(), answers.response(), answers.chat()] if bodies is None else bodies
        self.billed = len(bodies)
        dated = [{key: ENDED_S if key.startswith("created") else one[key] for key in one} for one in bodies]
        responses = [{"status_code": 200, "body": body} for body in dated]
        responses.append({"status_code": 400, "body": {"error": {"message": "no"}}})
        self.lines = [self._line(index, response) for index, response in enumerate(responses)]
        self.lines.append(self._line(-1, None, {"code": "batch_expired", "message": "late"}))

    def _line(self, index, response, error=None):
        id = f"batch_req_{uuid.uuid4().hex}"
        return {"id": id, "custom_id": f"{CUSTOM_ID}-{index}", "response": response, "error": error}

    def status(self, state="completed"):
        status = {"id": self.id, "object": "batch", "input_file_id": "file-in", "status": state, f"{state}_at": ENDED_S}
        if state == "completed":
            status |= {"output_file_id": self.file, "usage": {"input_tokens": 6000, "output_tokens": 1500}}
        return {**status, "request_counts": {"completed": self.billed * (state == "completed"), "failed": 0}}

    def submit(self, wire, client):
        wire.add(whole(self.status("validating")))
        return client.batches.create(input_file_id="file-in", endpoint="/v1/responses", completion_window="24h")

    def poll(self, wire, client, state="completed"):
        wire.add(whole(self.status(state)))
        return client.batches.retrieve(self.id)

    def read_file(self, wire, client, **headers):
        wire.add(download(self.lines, **headers))
        return client.files.content(self.file)

    def fetch(self, wire, client):
        self.poll(wire, client)
        assert self.read_file(wire, client).content == jsonl(self.lines)


class AnthropicBatch:
    line_usd = answers.HAIKU / 2

    def __init__(self, billed=3):
        self.id, self.billed = f"msgbatch_{uuid.uuid4().hex}", billed
        results = [{"type": "succeeded", "message": answers.message(service_tier="batch")} for _ in range(billed)]
        results += [{"type": "errored", "error": {"type": "error"}}, {"type": "canceled"}, {"type": "expired"}]
        self.lines = [{"custom_id": f"{CUSTOM_ID}-{index}", "result": one} for index, one in enumerate(results)]

    def status(self, wire, state="ended"):
        status = {"id": self.id, "type": "message_batch", "processing_status": state}
        if state == "ended":
            status |= {"ended_at": ENDED, "results_url": f"{wire.url}/v1/messages/batches/{self.id}/results"}
        return {**status, "request_counts": {"succeeded": self.billed * (state == "ended")}}

    def submit(self, wire, client):
        wire.add(whole(self.status(wire, "in_progress")))
        return client.messages.batches.create(requests=[{"custom_id": CUSTOM_ID, "params": {}}])

    def results(self, wire, client, answer=None):
        wire.add(whole(self.status(wire)), answer or download(self.lines))
        return client.messages.batches.results(self.id)

    def fetch(self, wire, client):
        assert len(list(self.results(wire, client))) == len(self.lines)


class GeminiBatch:
    line_usd = (2000 * 0.3 + 500 * 2.5) / 2e6

    def __init__(self, bodies=None, *, inline=False):
        self.id, self.file, self.inline = f"batches/{uuid.uuid4().hex}", f"files/{uuid.uuid4().hex}", inline
        bodies = [answers.gemini({"cachedContentTokenCount": 0}) for _ in range(3)] if bodies is None else bodies
        self.billed = len(bodies)
        self.results = [*({"response": body} for body in bodies), {"error": {"code": 3, "message": "no"}}]
        self.lines = [{**one, "key": f"{CUSTOM_ID}-{index}"} for index, one in enumerate(self.results)]

    def status(self, state="SUCCEEDED", model="gemini-2.5-flash"):
        about = {"model": f"models/{model}", "state": f"BATCH_STATE_{state}"}
        if state == "SUCCEEDED":
            inline = {"inlinedResponses": {"inlinedResponses": self.results}}
            about |= {"endTime": ENDED, "output": inline if self.inline else {"responsesFile": self.file}}
        return {"name": self.id, "metadata": about}

    def submit(self, wire, client):
        wire.add(whole(self.status("PENDING")))
        return client.batches.create(model="gemini-2.5-flash", src="files/in")

    def poll(self, wire, client, *state):
        wire.add(whole(self.status(*state)))
        return client.batches.get(name=self.id)

    def read_file(self, wire, client, **options):
        wire.add(download(self.lines))
        return client.files.download(file=self.file, **options)

    def fetch(self, wire, client):
        self.poll(wire, client)
        assert self.inline or self.read_file(wire, client) == jsonl(self.lines)
