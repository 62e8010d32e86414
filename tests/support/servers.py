"""A real HTTP server on loopback, whose routes a test sets."""

import json
import threading
from collections import defaultdict
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests[self.path].append(self.headers)
        route = self.server.routes.get(self.path)
        with suppress(ConnectionError):
            if callable(route):
                route(self)
            elif route is None:
                self.reply(404)
            else:
                self.reply(200, route)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.body = body if "form" in self.headers.get("Content-Type", "") else json.loads(body)
        self.do_GET()

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.routes = {}
        self.requests = defaultdict(list)
        self.url = f"http://127.0.0.1:{self.server_port}"


@contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def in_turn(*routes):
    """A route that answers as each of these in turn, and from then on as the last."""
    left = list(routes)
    return lambda handler: (left.pop(0) if len(left) > 1 else left[0])(handler)


def status(code, body=b"", **headers):
    return lambda handler: handler.reply(code, body, {name.replace("_", "-"): v for name, v in headers.items()})
