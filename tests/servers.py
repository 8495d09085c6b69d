"""A local HTTP server that stands in for the Hugging Face hub, or for any other host of files."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from huggingface_hub import constants

COMMIT = "c" * 40


@contextlib.contextmanager
def serving(monkeypatch, files, token=None):
    """Serve `files`, from paths to bytes, and point the hub's client at them.

    Yields the server's address, and a list that collects the method, path and token of requests.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
            requests.append((self.command, self.path, sent))
            content = files.get(self.path)
            status = 401 if token not in (None, sent) else 404 if content is None else 200
            content = content if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", files.get("commit", COMMIT))
            if status != 200:
                self.send_header("X-Error-Code", {401: "RepoNotFound"}.get(status, "EntryNotFound"))
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)  # not the environment's
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield url, requests
        finally:
            server.shutdown()
