"""moto's S3 server on loopback, with a switch that makes it fail."""

import logging
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


@contextmanager
def s3_server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    store, moto = (
        SimpleNamespace(refuses=lambda method, path: None),
        DomainDispatcherApplication(create_backend_app),
    )

    def application(request, respond):
        if refusal := store.refuses(request["REQUEST_METHOD"], request["PATH_INFO"]):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond({"AccessDenied": "403 Forbidden", "SlowDown": "503 Slow Down"}[refusal], [("Connection", "close")])
            return [f"<Error><Code>{refusal}</Code><Message>{refusal}</Message></Error>".encode()]
        return moto(request, respond)

    server = make_server("127.0.0.1", 0, application, threaded=True)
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
