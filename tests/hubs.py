"""A stand-in for the Hub's data sets on this machine. It serves folders, through the real clients."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub

COMMIT = "c" * 40
OWNER = "owner"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        address = urlsplit(self.path)
        path = unquote(address.path)
        words = path.removeprefix("/api").removeprefix("/datasets/").split("/")
        if len(words) == 1 and (self.server.folder / words[0]).is_dir():  # an id from before owners
            return self.send(307, b"", Location=f"/api/datasets/{OWNER}/{words[0]}?{address.query}")
        if words[0] != OWNER or not (root := self.server.folder / words[1]).is_dir():
            return self.send(404, b"{}", **{"X-Error-Code": "RepoNotFound"})
        action, inner = "".join(words[2:3]), root.joinpath(*words[4:])
        if action in ("", "revision"):
            files = [{"rfilename": str(each.relative_to(root))} for each in root.rglob("*") if each.is_file()]
            return self.answer({"id": f"{OWNER}/{root.name}", "sha": COMMIT, "siblings": files})
        if action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.answer([_entry(root / each, root) for each in asked if (root / each).exists()])
        if action == "tree" and inner.is_dir():
            found = inner.rglob("*") if "recursive=true" in address.query.lower() else inner.iterdir()
            return self.answer([_entry(each, root) for each in sorted(found)])
        if action != "resolve" or not inner.is_file():
            return self.send(404, b"{}", **{"X-Error-Code": "EntryNotFound"})
        content = inner.read_bytes()
        headers = {"ETag": _entry(inner, root)["oid"]}
        if self.command == "GET":
            self.server.fetched.append(str(inner.relative_to(root)))
        if span := self.headers["Range"]:
            first, last = span.removeprefix("bytes=").split("-")
            return self.send(206, content[int(first) : int(last or len(content)) + 1], **headers)
        return self.send(200, content, **headers)

    do_HEAD = do_POST = do_GET

    def answer(self, content):
        self.send(200, json.dumps(content).encode(), **{"Content-Type": "application/json"})

    def send(self, status, content, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content), "X-Repo-Commit": COMMIT}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


def _entry(path, root):
    content = path.read_bytes() if path.is_file() else b""
    kind = "file" if path.is_file() else "directory"
    oid = hashlib.sha1(content).hexdigest()
    return {"type": kind, "path": str(path.relative_to(root)), "size": len(content), "oid": oid}


@contextmanager
def serving(folder, cache, monkeypatch):
    """Each folder in `folder` is the data set `owner/<its name>`. `go_offline()` sets what HF_HUB_OFFLINE does."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        server.folder, server.fetched = folder, []
        hub = {"ENDPOINT": address, "HF_HUB_CACHE": str(cache / "hub"), "HF_HUB_DISABLE_TELEMETRY": True}
        hub["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        own = {"HF_ENDPOINT": address, "HF_DATASETS_CACHE": cache / "datasets"}
        own |= {"HF_UPDATE_DOWNLOAD_COUNTS": False, "USE_PARQUET_EXPORT": False}  # these would call other hosts
        own["HUB_DATASETS_URL"] = address + "/datasets/{repo_id}/resolve/{revision}/{path}"
        for module, settings in {huggingface_hub.constants: hub, datasets.config: own}.items():
            for name, value in settings.items():
                monkeypatch.setattr(module, name, value)

        def go_offline(offline=True):
            huggingface_hub.HfFileSystem.clear_instance_cache()
            for module in (huggingface_hub.constants, datasets.config):
                monkeypatch.setattr(module, "HF_HUB_OFFLINE", offline)

        server.go_offline = go_offline
        go_offline(False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()
