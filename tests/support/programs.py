"""The real Collector and Jaeger as processes on loopback, and stand-ins for a trace backend and a load balancer."""

import gzip
import itertools
import os
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import server
from tests.support.otlp import PROTOBUF

ROOT = Path(__file__).parents[2]
PATIENCE_S = 120

# A new connection for each request, since the tests kill the servers.
_http = httpx.Client(timeout=PATIENCE_S, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


def eventually(check):
    """Patient enough for a loaded machine, and for the Collector's pauses between retries."""
    return server.eventually(check, timeout=PATIENCE_S)


@contextmanager
def reserved_port():
    """A port that refuses connections until a server listens on it, and that no other test gets in the meantime.

    Linux lets a server with SO_REUSEADDR share it with this socket, which never listens.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def local_url(port):
    return f"http://127.0.0.1:{port}"


def post_spans(url, body):
    return _http.post(f"{url}/v1/traces", content=body, headers=PROTOBUF)


def samples(url):
    """What a Prometheus endpoint shows."""
    text = _http.get(url).raise_for_status().text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


class _Program:
    """Runs for the length of a `with` block. Killed and started again, it keeps its ports and its folder."""

    def __init__(self, name, config):
        program = ROOT / "collector" / "bin" / name
        if not program.exists():
            raise RuntimeError(f"{program} is missing. collector/build.sh and collector/install-jaeger.sh make it.")
        self._command = [program, "--config", ROOT / config]
        self._resources = ExitStack()
        self._folder = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix=f"spanledger-{name}-")))
        self._env = {}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()
        print(self.log[-4000:])  # pytest shows it if the test has failed
        self._resources.close()

    def start(self):
        with (self._folder / "log").open("w") as log:
            env = {**os.environ, **self._env}
            self._process = subprocess.Popen(self._command, env=env, cwd=self._folder, stdout=log, stderr=log)
        try:
            eventually(lambda: "Everything is ready" in self.log or not self._is_running())
            assert self._is_running(), self.log
        except BaseException:
            self.kill()
            raise

    def stop(self):
        self._process.terminate()
        assert self._process.wait(PATIENCE_S) == 0, self.log

    def kill(self):
        self._process.kill()
        self._process.wait()

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def _is_running(self):
        return self._process.poll() is None

    def _address(self):
        return f"127.0.0.1:{self._resources.enter_context(reserved_port())}"


class Collector(_Program):
    def __init__(self, ledger_url, backend_url=None, *, config="otel-config.yaml", env=None):
        """Without `backend_url`, the trace backend is down."""
        super().__init__("otelcol", config)
        http, grpc, self._metrics = self._address(), self._address(), self._address()
        self.url, self.grpc_url = f"http://{http}", f"http://{grpc}"
        self._env = {
            "OTELCOL_HTTP_ADDRESS": http,
            "OTELCOL_GRPC_ADDRESS": grpc,
            "OTELCOL_STORAGE_DIR": str(self._folder / "queue"),
            "OTELCOL_METRICS_LEVEL": "normal",
            "OTELCOL_METRICS_PORT": self._metrics.partition(":")[2],
            "SPANLEDGER_ENDPOINT": ledger_url,
            "TRACE_BACKEND_ENDPOINT": backend_url or f"http://{self._address()}",
            **(env or {}),
        }

    def metric(self, name, exporter="otlp_http/ledger"):
        """Added up over spans and logs, which have a queue each. None until the Collector has reported it."""
        found = [
            sample.value
            for sample in samples(f"http://{self._metrics}/metrics")
            if sample.name.removesuffix("_total") == name and sample.labels.get("exporter") == exporter
        ]
        return sum(found) if found else None

    def wait_until_delivered(self):
        """A request leaves the ledger's queue only when the ledger has answered it."""
        eventually(lambda: self.metric("otelcol_exporter_queue_size") == 0)


class Jaeger(_Program):
    def __init__(self):
        super().__init__("jaeger", "deploy/jaeger.yaml")
        otlp, query = self._address(), self._address()
        self.otlp_url, self.url = f"http://{otlp}", f"http://{query}"
        self._env = {"JAEGER_OTLP_HTTP_ADDRESS": otlp, "JAEGER_QUERY_ADDRESS": query}

    def download(self, path):
        return _http.get(f"{self.url}{path}").text

    def spans(self, trace_id):
        """In OTLP/JSON, with the attributes as a mapping. Empty for an unknown trace."""
        response = _http.get(f"{self.url}/api/v3/traces/{trace_id}")
        if response.status_code == 404:
            return []
        return [
            span | {"attributes": {one["key"]: next(iter(one["value"].values())) for one in span.get("attributes", ())}}
            for resource in response.raise_for_status().json()["result"]["resourceSpans"]
            for scope in resource["scopeSpans"]
            for span in scope["spans"]
        ]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        plain = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.paths.add(self.path)
        self.send_response(self.server.take(plain) if self.path == "/v1/traces" else 200)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


class _StandIn(ThreadingHTTPServer):
    """Hands each OTLP/HTTP request to `take`, which returns the status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.paths = local_url(self.server_port), set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class Balancer(_StandIn):
    """Gives each request to the next server, whatever its traces. One that is gone costs a 502 and is left out."""

    def __init__(self, urls):
        super().__init__()
        self._urls, self._turns, self.gone = urls, itertools.count(), set()

    def take(self, body):
        urls = [url for url in self._urls if url not in self.gone] or self._urls
        url = urls[next(self._turns) % len(urls)]
        try:
            return post_spans(url, body).status_code
        except httpx.TransportError:
            self.gone.add(url)
            return 502


class Sink(_StandIn):
    """Keeps what it gets, so that a test can see exactly what was exported."""

    def __init__(self):
        super().__init__()
        self.requests = []

    def take(self, body):
        self.requests.append(ExportTraceServiceRequest.FromString(body))
        return 200

    @property
    def spans(self):
        return [
            span
            for request in self.requests
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
