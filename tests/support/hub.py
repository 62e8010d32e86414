"""Routes that make a loopback server a hub with one model, or one dataset."""

import hashlib
import json
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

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


class DatasetHub:
    """Likewise. `files` maps each path in the repository to its content."""

    def __init__(self, repository, files):
        self._repository, self._files = repository, files
        folders = {str(folder) for name in files for folder in Path(name).parents} - {"."}
        self._entries = [{"type": "directory", "path": name, "oid": "0"} for name in folders]
        self._entries += [{"type": "file", "path": n, "size": len(c), "oid": _hash(c)} for n, c in files.items()]

    def get(self, address):
        url, api = urlsplit(address), f"/api/datasets/{self._repository}"
        path = unquote(url.path)
        if path.startswith(f"/datasets/{self._repository}/resolve/"):
            if (content := self._files.get(path.split("/", 6)[6])) is not None:
                return lambda handler: self._file(handler, content)
        elif path.startswith(f"{api}/tree/"):
            folder, deep = Path("/".join(path.split("/")[7:])), "recursive=true" in url.query.lower()
            inside = [one for one in self._entries if folder in Path(one["path"]).parents[: None if deep else 1]]
            if inside:
                return json.dumps(inside).encode()
        elif path.startswith(f"{api}/paths-info/"):
            return self._paths_info
        elif path == api or path.startswith(f"{api}/revision/"):
            return json.dumps({"id": self._repository, "sha": COMMIT}).encode()
        known = self._repository in path
        return status(404, X_Error_Code="EntryNotFound" if known else "RepoNotFound", X_Repo_Commit=COMMIT)

    def _paths_info(self, handler):
        asked = handler.body["paths"] if isinstance(handler.body, dict) else parse_qs(handler.body.decode())["paths"]
        handler.reply(200, json.dumps([one for one in self._entries if one["path"] in asked]).encode())

    def _file(self, handler, content):
        headers = {"ETag": _hash(content), "X-Repo-Commit": COMMIT}
        if span := handler.headers.get("Range"):
            first, last = span.removeprefix("bytes=").split("-")
            return handler.reply(206, content[int(first) : int(last or len(content)) + 1], headers)
        return handler.reply(200, content, headers)


def _hash(content):
    return hashlib.sha1(content).hexdigest()
