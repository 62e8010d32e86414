"""moto's S3 server on loopback, with a switch that makes it fail, and a link to any server that can be cut."""

import asyncio
import logging
import re
import threading
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from stages.io.event_loop import BackgroundLoop

_REFUSALS = {"AccessDenied": "403 Forbidden", "SlowDown": "503 Slow Down", "NotImplemented": "501 Not Implemented"}


@contextmanager
def s3_server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store, moto = (
        SimpleNamespace(refuses=lambda method, path: None, has_conditions=True),
        DomainDispatcherApplication(create_backend_app),
    )

    def application(request, respond):
        if refusal := store.refuses(request["REQUEST_METHOD"], request["PATH_INFO"]):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(_REFUSALS[refusal], [("Connection", "close")])
            return [f"<Error><Code>{refusal}</Code><Message>{refusal}</Message></Error>".encode()]
        if not store.has_conditions:
            request.pop("HTTP_IF_NONE_MATCH", None)
        return moto(request, respond)

    server = make_server("127.0.0.1", 0, application, threaded=True)
    store.port = server.server_port
    store.environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "a-secret-for-the-test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield store
    finally:
        server.shutdown()


class Link:
    """A relay to a server, which can go down: it `refuses` connections, `hangs` on them, or is `busy` and says 503."""

    def __init__(self, port):
        self.url, self._upstream, self._fault, self._trap = None, port, None, None
        self._writers, self._loop, self._port = set(), BackgroundLoop(), 0
        self.went_down = None  # when
        self.mend()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._loop.run(self._cut("refuses"))
        self._loop.__exit__(None, None, None)

    def cut_at(self, pattern, fault):
        """At the first request that matches, which the server then never gets."""
        self._trap = re.compile(pattern.encode()), fault

    def mend(self):
        self._loop.run(self._open())

    async def _open(self):
        if self._fault:
            await self._cut("refuses")
        self._fault, self._server = None, await asyncio.start_server(self._relay, "127.0.0.1", self._port)
        self._port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"

    async def _cut(self, fault):
        self._fault = fault
        if fault == "refuses":
            self._server.close()
            for writer in list(self._writers):
                writer.transport.abort()

    async def _relay(self, reader, writer):
        async def answer(replies):
            with suppress(OSError):
                while chunk := await replies.read(2**16):
                    writer.write(chunk)
                    await writer.drain()
            writer.close()

        self._writers.add(writer)
        server = answering = None
        with suppress(OSError, asyncio.CancelledError):
            while chunk := await reader.read(2**16):
                if self._trap and self._trap[0].search(chunk):
                    (_, fault), self._trap, self.went_down = self._trap, None, time.monotonic()
                    await self._cut(fault)
                if self._fault == "busy":
                    writer.write(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
                if self._fault:
                    if server:  # a server with one thread must not be left waiting for the rest of a request
                        answering.cancel()
                        server.close()
                    while await reader.read(2**16):
                        pass
                    break
                if not server:
                    replies, server = await asyncio.open_connection("127.0.0.1", self._upstream)
                    answering = asyncio.create_task(answer(replies))
                server.write(chunk)
                await server.drain()
        self._writers.discard(writer)
        for end in filter(None, (writer, server)):
            end.close()
