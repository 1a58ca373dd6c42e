"""A stand-in for the Hugging Face Hub on loopback, which serves folders and fails on request."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

_INFO = re.compile(r"/api/models/(?P<repository>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<repository>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)")
_ACTION = re.compile(
    r"/api/models/(?P<repository>[^/]+/[^/]+)/(?P<action>preupload|commit|branch)/(?P<revision>[^/]+)"
)
_LARGE = 1000  # bytes; such files go through Git LFS


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, patch):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.patch = patch
        self.revisions = {}  # (repository, revision) -> commit, and its files' bytes by name
        self.gated = set()
        self.private = set()
        self.read_only = False
        self.uploads = {}  # SHA-256 -> bytes
        self.faults = {}  # part of a path -> an HTTP status, "drop" (no answer) or "cut" (half an answer)
        self.faults_left = float("inf")
        self.honours_ranges = True
        self.on_range = lambda: None
        self.requests = []  # paths
        self.sent = {}  # file name -> the furthest byte asked for

    def publish(self, repository, folder, revision="main"):
        """Serve a folder's files as they are now, and return their commit."""
        files = {
            str(path.relative_to(folder)): path.read_bytes()
            for path in sorted(Path(folder).rglob("*"))
            if path.is_file()
        }
        return self.store(repository, revision, files)

    def store(self, repository, revision, files):
        commit = hashlib.sha1(b"".join(name.encode() + data for name, data in files.items())).hexdigest()
        self.revisions[repository, revision] = self.revisions[repository, commit] = commit, files
        return commit

    def downloaded(self):
        """The safetensors files that were asked for to their end."""
        sizes = {name: len(data) for _, files in self.revisions.values() for name, data in files.items()}
        return {
            name for name, end in self.sent.items() if name.endswith(".safetensors") and end == sizes[name]
        }

    def go_offline(self):
        self.patch.setenv("HF_HUB_OFFLINE", "1")
        self.patch.setattr(constants, "HF_HUB_OFFLINE", True)

    def handle_error(self, request, client_address):
        """A client may hang up once it has the bytes that it wanted."""


@contextmanager
def serve_hub(home):
    """A `Hub` that this process and its children use instead of the real one, with `home` as HF_HOME."""
    with pytest.MonkeyPatch.context() as patch, Hub(patch) as hub:
        folders = {"HF_HUB_CACHE": f"{home}/hub", "HF_ASSETS_CACHE": f"{home}/assets"}
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), **folders}.items():
            patch.setenv(name, value)
        patch.setenv("HF_HUB_OFFLINE", "0")
        patch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        patch.setenv("HF_HUB_DISABLE_XET", "1")
        patch.setenv("no_proxy", "127.0.0.1")
        # huggingface_hub has read its environment already.
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_XET": True,
            **folders,
        }.items():
            patch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        self.fault = next((fault for part, fault in hub.faults.items() if part in path), None)
        if self.fault:
            hub.faults_left -= 1
            self.fault = self.fault if hub.faults_left >= 0 else None
        route = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if self.fault == "drop":
            return
        if isinstance(self.fault, int):
            self._reply(self.fault, {"Retry-After": 7})
        elif not route or route["repository"] not in {repository for repository, _ in hub.revisions}:
            self._reply(401, {"X-Error-Code": "RepoNotFound"})
        elif not (found := hub.revisions.get((route["repository"], unquote(route["revision"] or "main")))):
            self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif route.re is _INFO:
            siblings = [{"rfilename": name} for name in found[1]]
            info = {"id": route["repository"], "sha": found[0], "siblings": siblings}
            info["private"] = route["repository"] in hub.private
            self._reply(200, {}, json.dumps(info).encode())
        elif route["repository"] in hub.gated:
            self._reply(401, {"X-Error-Code": "GatedRepo"})
        else:
            self._file(unquote(route["name"]), *found)

    do_HEAD = do_GET

    def do_PUT(self):
        self.fault, data = None, self.rfile.read(int(self.headers["Content-Length"]))
        self.server.uploads[hashlib.sha256(data).hexdigest()] = data
        self._reply(200, {})

    def do_POST(self):
        hub, path, self.fault = self.server, urlsplit(self.path).path, None
        lines = [json.loads(it) for it in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        hub.requests.append(path)
        if hub.read_only:
            status, answer = 403, {"error": "you may only read"}
        elif path == "/api/repos/create":
            status, answer = self._create(lines[0])
        elif path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/upload"}}}
            objects = [it | ({} if it["oid"] in hub.uploads else upload) for it in lines[0]["objects"]]
            status, answer = 200, {"transfer": "basic", "objects": objects}
        else:
            route = _ACTION.fullmatch(path)
            status, answer = self._act(
                route["action"], route["repository"], unquote(route["revision"]), lines
            )
        self._reply(status, {}, json.dumps(answer).encode())

    def _create(self, asked):
        hub, repository = self.server, f"{asked['organization']}/{asked['name']}"
        exists = (repository, "main") in hub.revisions
        if not exists:
            hub.store(repository, "main", {".gitattributes": b""})
            hub.private |= (
                {repository} if asked.get("visibility") == "private" or asked.get("private") else set()
            )
        return 409 if exists else 200, {"url": f"{hub.url}/{repository}"}

    def _act(self, action, repository, revision, lines):
        hub, found = self.server, self.server.revisions.get((repository, revision))
        if action == "branch":
            hub.revisions.setdefault((repository, revision), hub.revisions[repository, "main"])
            return 409 if found else 200, {}
        if action == "preupload":
            modes = [(it["path"], "lfs" if it["size"] > _LARGE else "regular") for it in lines[0]["files"]]
            return 200, {
                "files": [{"path": path, "uploadMode": it, "shouldIgnore": False} for path, it in modes]
            }
        files = dict(found[1])
        for kind, value in ((it["key"], it["value"]) for it in lines[1:]):
            if kind == "deletedFile":
                del files[value["path"]]
            else:
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else hub.uploads[value["oid"]]
                )
        commit = hub.store(repository, revision, files)
        return 200, {"commitUrl": f"{hub.url}/{repository}/commit/{commit}", "commitOid": commit}

    def _file(self, name, commit, files):
        hub, headers = self.server, {"X-Repo-Commit": commit}
        if name not in files:
            self._reply(404, headers | {"X-Error-Code": "EntryNotFound"})
            return
        data = files[name]
        headers["ETag"] = f'"{hashlib.sha256(data).hexdigest()}"'
        status, start, stop = 200, 0, len(data)
        if hub.honours_ranges and (
            asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        ):
            hub.on_range()
            start, stop = int(asked[1]), min(stop, int(asked[2] or stop) + 1)
            status = 206 if start < stop else 416
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        if self.command == "GET":
            hub.sent[name] = max(stop, hub.sent.get(name, 0))
        self._reply(status, headers, data[start:stop])

    def _reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.fault == "cut" else body)

    def log_message(self, *_):
        pass
