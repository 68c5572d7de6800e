"""The exporter's server, with clients that are slow, many or confused."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from urllib.parse import urlsplit

import pytest

from gpumond.sinks.prometheus.listener import listen
from gpumond.sinks.prometheus.server import MOST_CLIENTS, Response, Server
from tests.support.metrics import ANY_PORT, get, metrics_url
from tests.support.waiting import wait_until

LARGE = bytes(16 << 20)  # more than the kernel buffers


@pytest.fixture
def serve():
    """Starts a server that echoes the path, and gives a way to connect to it."""

    def respond(path, takes_gzip):
        return Response(HTTPStatus.OK, LARGE if path == "/large" else path.encode())

    def serve(timeout_s=200):
        listener = listen("127.0.0.1", 0)
        address = listener.getsockname()
        stack.callback(Server(listener, respond, timeout_s).close, 60)

        def connect(request=b""):
            client = stack.enter_context(socket.create_connection(address, timeout=60))
            client.sendall(request)
            return client

        return connect

    with contextlib.ExitStack() as stack:
        yield serve


def read_all(client):
    data = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while chunk := client.recv(1 << 20):
            data += chunk
    return bytes(data)


@pytest.mark.parametrize(
    ("request_", "status", "body"),
    [
        (b"GET /a?b=c HTTP/1.1\r\nHost: x\r\n\r\n", b"200", b"/a"),
        (b"GET http://x:1/a HTTP/1.0\r\n\r\n", b"200", b"/a"),
        (b"HEAD /a HTTP/1.1\r\n\r\n", b"200", b""),
        (b"POST /a HTTP/1.1\r\n\r\n", b"405", b""),
        (b"\x16\x03\x01\xff\r\n\r\n", b"400", b""),
    ],
)
def test_requests_are_answered(serve, request_, status, body):
    head, _, rest = read_all(serve()(request_)).partition(b"\r\n\r\n")
    assert (head.split()[1], rest) == (status, body)


def test_a_request_may_come_in_pieces_and_a_page_may_be_large(serve):
    client = serve()(b"GET /lar")
    client.sendall(b"ge HTTP/1.1\r\n\r\n")
    assert read_all(client).endswith(b"\r\n\r\n" + LARGE)


def test_an_endless_request_is_cut_off(serve):
    assert read_all(serve()(b"GET /" + b"a" * 20_000)) == b""


def test_a_client_that_neither_asks_nor_reads_is_dropped_in_time(serve):
    connect = serve(timeout_s=0.2)
    deaf = connect(b"GET /large HTTP/1.1\r\n\r\n")
    assert read_all(connect(b"GET /")) == b""
    assert len(read_all(deaf)) < len(LARGE)


def test_slow_clients_make_room_for_a_prompt_one(serve):
    connect = serve()
    threads = threading.active_count()
    slow = [connect(b"GET /") for _ in range(MOST_CLIENTS + 50)]
    assert read_all(connect(b"GET /a HTTP/1.1\r\n\r\n")).endswith(b"/a")
    assert [read_all(client) for client in slow[:50]] == [b""] * 50
    assert threading.active_count() <= threads


def test_a_crowd_is_served_while_sampling_goes_on_and_leaves_nothing_behind(driver, start):
    daemon = start("--prometheus", ANY_PORT)
    url = metrics_url(daemon)
    address = urlsplit(url).hostname, urlsplit(url).port
    daemon.next_up()
    descriptors = daemon.process.num_fds()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        for _ in range(2 * MOST_CLIENTS):
            stack.enter_context(socket.create_connection(address)).sendall(b"GET /metr")
        statuses = pool.map(lambda _: get(url)[0], range(400))
        daemon.next_up(2)
        assert set(statuses) == {200}
        assert daemon.process.num_fds() < descriptors + MOST_CLIENTS + 10
    wait_until(lambda: daemon.process.num_fds() < descriptors + 10)
    with socket.create_connection(address):
        assert daemon.stop() == 0
    assert "Traceback" not in daemon.output
