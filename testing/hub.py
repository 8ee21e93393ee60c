"""As much of the Hugging Face Hub as fetching by name needs, on loopback. Every repository is the same."""

import contextlib
import functools
import hashlib
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MAIN, OLDER = "a" * 40, "b" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # each maps a file's name to its bytes, or to an HTTP status
        self.main, self.token, self.faults = MAIN, None, {}
        self.asked = []
        self.downloaded = []  # whole files, rather than ranges
        self.gives_sha256 = True
        self.bytes_per_s = None  # of each stream of weights
        self.digest = functools.cache(lambda kind, content: hashlib.new(kind, content).hexdigest())
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def environment(self, cache):
        return {
            "HF_ENDPOINT": self.endpoint,
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "hf_nobody",
        }

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        revision, _, file = self.path.partition("/resolve/")[2].partition("/")
        commit = {"main": hub.main, "v1": OLDER}.get(revision, revision)
        hub.asked.append(file)
        if fault := hub.faults.pop(file, None):
            if fault == "late":
                return time.sleep(1)
            return self.reply(fault, {})
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        content = hub.commits[commit].get(file, 404)  # a bare 404, as mirrors give
        if isinstance(content, int):
            return self.reply(content, {})
        is_weights = file.endswith(".safetensors")
        etag = hub.digest("sha256" if is_weights and hub.gives_sha256 else "sha1", content)
        headers, rate = {"X-Repo-Commit": commit, "ETag": etag}, is_weights and hub.bytes_per_s
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, headers, memoryview(content)[int(span[1]) : int(span[2]) + 1], rate)
        if self.command == "GET":
            hub.downloaded.append(file)
        return self.reply(200, headers, content, rate)

    do_GET = do_HEAD

    def reply(self, status, headers, content=b"", bytes_per_s=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        started_s, piece_bytes = time.monotonic(), int(bytes_per_s or 1e8) // 100
        with contextlib.suppress(ConnectionError):
            for start in range(0, len(content) if self.command == "GET" else 0, piece_bytes):
                if bytes_per_s and self.server.bytes_per_s:
                    time.sleep(max(0, started_s + start / bytes_per_s - time.monotonic()))
                self.wfile.write(content[start : start + piece_bytes])

    def log_message(self, *_):
        pass
