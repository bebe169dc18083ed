"""The real `spanledger` command, as a process."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

COMMAND = [sys.executable, "-m", "spanledger.cli"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(check, *, timeout=30):
    """For another process's work, which cannot be flushed. Returns the first true result."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"still not so after {timeout} s"
        time.sleep(0.05)
    return result


def spanledger(*arguments, env=None, **options):
    command = [*COMMAND, *map(str, arguments)]
    options.setdefault("text", True)
    return subprocess.run(command, capture_output=True, timeout=120, env={**os.environ, **(env or {})}, **options)


class Server:
    """`spanledger serve` on free loopback ports, for the length of a `with` block."""

    def __init__(self, database, *arguments, env=None, port=0, python=sys.executable, **popen_options):
        self.database, ports = database, ("--port", str(port), "--grpc-port", "0")
        self._command = [python, *COMMAND[1:], "serve", "--db", str(database), *ports, *arguments]
        self._options = {"env": {**os.environ, **(env or {})}, **popen_options}

    def __enter__(self):
        self._log = tempfile.NamedTemporaryFile(suffix=".log")
        self.process = subprocess.Popen(self._command, stdout=self._log, stderr=self._log, **self._options)
        try:
            eventually(lambda: re.search(r"OTLP/gRPC: \S+\n", self.log) or self.process.poll() is not None, timeout=60)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url = re.search(r"Page, API: (\S+)", self.log)[1]
        self.grpc_address = re.search(r"OTLP/gRPC: (\S+)", self.log)[1]
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        return self

    def __exit__(self, *exc_info):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(timeout=30)
        finally:
            self.process.kill()
            self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def get(self, path, **params):
        return self.http.get(path, params=params).raise_for_status().json()

    def send(self, request, **options):
        """Post one OTLP/JSON request."""
        return self.http.post("/v1/traces", json=request, **options).raise_for_status().json()
