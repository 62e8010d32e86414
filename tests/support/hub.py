"""Routes that make a loopback server a model hub with one repository."""

import hashlib
import json
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.servers import status

COMMIT = "c0ffee" + "0" * 34


class Hub:
    """Takes the place of a server's routes. `send(handler, name, content)` writes a file's body."""

    def __init__(self, repository, folder, send):
        self._repository, self._send = repository, send
        self._files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def get(self, address):
        path, api = urlsplit(address).path, f"/api/models/{self._repository}"
        name = path.rpartition("/")[2]
        if path.startswith(f"/{self._repository}/resolve/") and name in self._files:
            return lambda handler: self._file(handler, name)
        if path == f"{api}/tree/{COMMIT}":
            tree = [{"type": "file", "path": n, "size": len(c), "oid": _hash(c)} for n, c in self._files.items()]
            return json.dumps(tree).encode()
        if path in (api, f"{api}/revision/{COMMIT}"):
            siblings = [{"rfilename": name} for name in self._files]
            return json.dumps({"id": self._repository, "sha": COMMIT, "siblings": siblings}).encode()
        return status(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)

    def _file(self, handler, name):
        content = self._files[name]
        handler.reply(200, b"", {"Content-Length": len(content), "ETag": _hash(content), "X-Repo-Commit": COMMIT})
        if handler.command == "GET":
            self._send(handler, name, content)


def _hash(content):
    return hashlib.sha1(content).hexdigest()
