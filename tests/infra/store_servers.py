"""MinIO, Azurite and a GCS emulator on loopback. Clients get their addresses, and dummy or anonymous credentials."""

import base64
import os
import socket
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

import fsspec
import psutil

from tests.support.clusters import free_port, kill_tree, wait_for

SECRET = "a-secret-for-the-test"
AZURE_KEY = base64.b64encode(SECRET.encode()).decode()


@dataclass
class Server:
    scheme: str
    port: int

    def environment(self, url=None):
        """With `url`, for a link to it."""
        url = url or f"http://127.0.0.1:{self.port}"
        return {
            "s3": {
                "AWS_ENDPOINT_URL": url,
                "AWS_ACCESS_KEY_ID": "testing",
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            },
            "az": {
                "AZURE_STORAGE_CONNECTION_STRING": (
                    f"DefaultEndpointsProtocol=http;AccountName=testing;AccountKey={AZURE_KEY};BlobEndpoint={url}/testing"
                )
            },
            "gs": {"STORAGE_EMULATOR_HOST": url, "FSSPEC_GCS_TOKEN": "anon", "NO_GCE_CHECK": "true"},
        }[self.scheme]

    @property
    def files(self):
        """The store's own client, with nothing of panscan's in between."""
        url, given = f"http://127.0.0.1:{self.port}", self.environment()
        options = {
            "s3": {
                "endpoint_url": url,
                "key": "testing",
                "secret": SECRET,
                "client_kwargs": {"region_name": "us-east-1"},
            },
            "az": {"connection_string": given.get("AZURE_STORAGE_CONNECTION_STRING")},
            "gs": {"endpoint_url": url, "token": "anon", "project": "testing"},
        }
        return fsspec.filesystem(self.scheme, use_listings_cache=False, **options[self.scheme])


@contextmanager
def serving(scheme, tools, folder):
    """With a bucket named `bucket`."""
    port, tools = free_port(), tools / "stores"
    command, environment = {
        "s3": (
            [tools / "minio/bin/minio", "server", "data", "--address", f"127.0.0.1:{port}", "--certs-dir", "certs"],
            {
                "MINIO_ROOT_USER": "testing",
                "MINIO_ROOT_PASSWORD": SECRET,
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
            },
        ),
        "az": (
            [
                tools / "azurite/node_modules/.bin/azurite-blob",
                *("--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence", "--silent"),
                *("--disableTelemetry", "--skipApiVersionCheck"),
            ],
            {"AZURITE_ACCOUNTS": f"testing:{AZURE_KEY}"},
        ),
        "gs": (
            [
                tools / "gcs/bin/gcp-storage-emulator",
                "start",
                "--host",
                "127.0.0.1",
                "--port",
                port,
                "--in-memory",
                "-q",
            ],
            {},
        ),
    }[scheme]
    with (log := folder / "server.log").open("w") as file:
        process = psutil.Popen(
            list(map(str, command)), cwd=folder, env=os.environ | environment, stdout=file, stderr=subprocess.STDOUT
        )
    try:
        wait_for(lambda: _listens(port), 60, log.read_text)
        (server := Server(scheme, port)).files.mkdir("bucket")
        yield server
    finally:
        kill_tree(process)
        process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
