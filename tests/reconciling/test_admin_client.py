"""How `--fetch` uses HTTP. These tests need no provider's SDK, so they can run with the lowest urllib3."""

import gzip
import logging
import os
import socket
import ssl
import subprocess
import threading
from base64 import b64encode
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.client import parse_headers
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest

from spanledger.ledger import BadInput, LedgerError
from spanledger.ledger.reconciling import fetching

KEY = "admin-7f3a9c"
HOST = "billing.test"
PAGE = b'{"data": []}'


def answer(status=200, body=PAGE, **headers):
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} Whatever\r\n{lines}\r\n".encode() + body


def get(url):
    return list(fetching.AdminClient(url, KEY, "ADMIN_KEY", {"x-api-key": KEY}).pages("/usage", {}))


class Scripted(ThreadingTCPServer):
    """A provider that sends each of `answers` in turn, and then pages. It is its own proxy too."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.answers, self.requests, self.tls = [], [], None
        self.finished = threading.Event()

    def stalling_after(self, beginning):
        return lambda out: (out.write(beginning), self.finished.wait(30))


class _Handler(StreamRequestHandler):
    def setup(self):
        if self.request.recv(1, socket.MSG_PEEK) == b"\x16":  # a TLS handshake
            self.request = self.server.tls.wrap_socket(self.request, server_side=True, do_handshake_on_connect=False)
        super().setup()

    def handle(self):
        with suppress(OSError):
            method, target, _ = self.rfile.readline().decode().split()
            self.server.requests.append((f"{method} {target}", parse_headers(self.rfile)))
            if method == "CONNECT":
                self.wfile.write(answer(body=b""))
                _Handler(self.request, self.client_address, self.server)
                return
            reply = self.server.answers.pop(0) if self.server.answers else answer()
            reply(self.wfile) if callable(reply) else self.wfile.write(reply)

    def finish(self):
        super().finish()
        self.request.close()


@pytest.fixture
def api(monkeypatch, waits):
    """Every name resolves to this server, so no request can go anywhere else."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Scripted() as server:
        address = (socket.AF_INET, socket.SOCK_STREAM, 0, "", server.server_address)
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [address])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.finished.set()
        server.shutdown()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "host.pem"
    command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={HOST} -addext subjectAltName=DNS:{HOST}"
    subprocess.run([*command.split(), "-keyout", f"{path}.key", "-out", path], check=True, capture_output=True)
    return str(path)


@pytest.fixture
def https(api, certificate, monkeypatch):
    """The address of `api` over TLS, with a certificate that SSL_CERT_FILE trusts."""
    api.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    api.tls.load_cert_chain(certificate, f"{certificate}.key")
    # tests/conftest.py has turned this method off.
    monkeypatch.setattr(ssl.SSLContext, "load_default_certs", lambda self, *_: self.set_default_verify_paths())
    monkeypatch.setenv("SSL_CERT_FILE", certificate)
    return f"https://{HOST}:{api.port}"


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504, 529])
def test_a_passing_failure_is_tried_five_times_with_growing_waits(api, waits, status):
    api.answers = [answer(status, b'{"error": {"message": "Busy"}}')] * 5
    with pytest.raises(LedgerError, match=rf"status {status} \(Busy\). That was the last of 5 attempts"):
        get(api.url)
    assert (len(api.requests), waits) == (5, [1, 2, 4, 8])


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308, 400, 401, 403, 404, 413, 501])
def test_any_other_status_is_neither_retried_nor_followed(api, waits, status):
    api.answers = [answer(status, Retry_After=1, Location=f"{api.url}/elsewhere")]
    with pytest.raises(BadInput, match=f"status {status}"):
        get(api.url)
    assert (len(api.requests), waits) == (1, [])


@pytest.mark.parametrize(("asked", "wait_s"), [("120", 120), ("2.5", 2.5), ("soon", 1), ("0", 1), ("-3", 1)])
def test_retry_after_is_obeyed_where_it_names_a_wait(api, waits, asked, wait_s):
    api.answers = [answer(529, Retry_After=asked)]
    assert (get(api.url), waits) == ([{"data": []}], [wait_s])


def test_a_wait_beyond_the_cap_ends_the_attempts_and_is_named_in_full(api, waits):
    tomorrow = format_datetime(datetime.now(UTC) + timedelta(seconds=86_490), usegmt=True)
    for asked, shown in (("121", "121"), ("86400", "86,400"), (tomorrow, r"86,4\d\d")):
        api.answers = [answer(429, Retry_After=asked)]
        with pytest.raises(LedgerError, match=f"asks to wait {shown} seconds"):
            get(api.url)
    assert (len(api.requests), waits) == (3, [])


def test_failures_before_and_within_the_body_share_the_five_attempts(api, waits):
    cut_off = answer(body=b"ff\r\n{", Transfer_Encoding="chunked")
    api.answers = [answer(500), cut_off, b"", cut_off]
    assert (get(api.url), waits) == ([{"data": []}], [1, 2, 4, 8])
    api.answers = [answer(500), cut_off, b"", cut_off, cut_off]
    with pytest.raises(LedgerError, match=r"cannot be reached: .* the last of 5 attempts"):
        get(api.url)
    assert len(api.requests) == 10


@pytest.mark.parametrize("beginning", [b"", answer(body=b"{")], ids=["headers", "body"])
def test_a_provider_that_stalls_is_given_up(api, monkeypatch, beginning):
    monkeypatch.setattr(fetching, "TIMEOUT_S", 0.05)
    api.answers = [api.stalling_after(beginning)] * 5
    with pytest.raises(LedgerError, match=r"127.0.0.1 cannot be reached: timed out. That was the last of 5"):
        get(api.url)


def test_no_answer_is_read_beyond_the_limit(api, monkeypatch):
    """The connections stay open, so a client that read a body to its end would time out."""
    monkeypatch.setattr(fetching, "MAX_FETCHED_BYTES", 2**20)
    monkeypatch.setattr(fetching, "TIMEOUT_S", 20)
    api.answers = [api.stalling_after(answer(status, b" " * (2**20 + 1))) for status in (503, 200)]
    began = datetime.now(UTC)
    with pytest.raises(BadInput, match="larger than 1 MiB"):
        get(api.url)
    assert datetime.now(UTC) - began < timedelta(seconds=15)


def test_an_answer_is_never_decompressed(api):
    api.answers = [answer(body=gzip.compress(PAGE), Content_Encoding="gzip")]
    with pytest.raises(BadInput, match="is not JSON"):
        get(api.url)
    assert api.requests[0][1]["Accept-Encoding"] == "identity"


def test_a_key_that_is_echoed_reaches_no_message_and_no_log(api, caplog):
    caplog.set_level(logging.DEBUG)
    api.answers = [f"HTTP/1.1 500 No\r\nno header {KEY}\r\n\r\n".encode(), *[f"{KEY}\r\n".encode()] * 4]
    with pytest.raises(LedgerError, match=r"cannot be reached: \[the key\]") as failure:
        get(api.url)
    assert KEY not in f"{failure.value} {caplog.text}"


def test_a_host_that_urllib3_would_read_otherwise_is_refused():
    with pytest.raises(BadInput, match="must look like"):
        fetching.AdminClient(f"http://{HOST}\\[::1]", KEY, "ADMIN_KEY", {})


def test_the_key_goes_only_to_a_host_with_a_trusted_certificate(api, https, monkeypatch):
    with pytest.raises(LedgerError, match="mismatch"):
        get(https.replace(HOST, "other.test"))
    with monkeypatch.context() as changed:
        changed.delenv("SSL_CERT_FILE")
        with pytest.raises(LedgerError, match="CERTIFICATE_VERIFY_FAILED"):
            get(https)
    assert api.requests == []
    assert get(https) == [{"data": []}]


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_the_environments_proxy_gets_its_password_and_not_the_key(api, https, monkeypatch, scheme):
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}me:p%40%C3%9F@127.0.0.1:{api.port}")
    assert get(https) == [{"data": []}]
    (tunnel, for_proxy), (request, for_provider) = api.requests
    assert (tunnel, request) == (f"CONNECT {HOST}:{api.port}", "GET /usage")
    assert for_proxy["Proxy-Authorization"] == f"Basic {b64encode('me:p@ß'.encode()).decode()}"
    assert (for_proxy["x-api-key"], for_provider["x-api-key"], for_provider["Proxy-Authorization"]) == (None, KEY, None)


def test_loopback_and_the_hosts_in_no_proxy_are_asked_directly(api, https, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", api.url)
    monkeypatch.setenv("NO_PROXY", HOST)
    assert get(https) == get(api.url)
    assert [request for request, _ in api.requests] == ["GET /usage"] * 2


def test_an_unusable_proxy_is_named_without_its_password(api, https, monkeypatch):
    for proxy in (f"socks5://me:secret@127.0.0.1:{api.port}", "http://me:secret@127.0.0.1:port"):
        monkeypatch.setenv("HTTPS_PROXY", proxy)
        with pytest.raises(BadInput, match="HTTPS_PROXY must look like") as failure:
            get(https)
        assert "secret" not in str(failure.value)
    assert api.requests == []
