"""As much of the Hugging Face hub as its client needs, on loopback, with outages on demand."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

MODEL = "owner/model"


class HubServer:
    """Serves `MODEL`. `failures` are the statuses of its next replies; None drops the connection."""

    def __init__(self):
        self.commits, self.refs = {}, {}
        self.failures, self.asked = [], []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.hub = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def push(self, folder, *refs):
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[commit] = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.refs.update(dict.fromkeys((commit, *refs), commit))
        return commit

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        if MODEL not in path:
            return self._reply(404)
        hub.asked.append(path)
        if hub.failures:
            status = hub.failures.pop(0)
            return status and self._reply(status)
        action, revision, *name = path.partition(MODEL)[2].split("/")[1:] or ("revision", "main")
        if (commit := hub.refs.get(revision)) is None:
            return self._reply(404, **{"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if action == "revision":
            return self._reply(200, json.dumps({"id": MODEL, "sha": commit}).encode())
        if action == "tree":
            tree = [{"type": "file", "path": n, "size": len(d), "oid": _oid(d)} for n, d in files.items()]
            return self._reply(200, json.dumps(tree).encode())
        return self._reply(200, files[name[0]], **{"X-Repo-Commit": commit, "ETag": _oid(files[name[0]])})

    do_HEAD = do_GET

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()
