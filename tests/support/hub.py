"""An Environments Hub on loopback, written to the protocol that the Prime CLI speaks."""

import hashlib
import io
import json
import tarfile
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

KEY = "a-key-for-the-local-hub"


def wheel(name, version, source, requires=("verifiers",), more=None):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n" + "".join(
        f"Requires-Dist: {r}\n" for r in requires
    )
    info, data = f"{name}-{version}.dist-info", io.BytesIO()
    files = {
        f"{name}.py": source,
        **(more or {}),
        f"{info}/METADATA": metadata,
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    with zipfile.ZipFile(data, "w") as archive:
        for path, text in {**files, f"{info}/RECORD": "".join(f"{path},,\n" for path in files)}.items():
            archive.writestr(path, text)
    return data.getvalue()


def archive_of(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return data.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, key = self.server, self.headers["Authorization"]
        hub.requests.append((self.path, key))
        status, body, headers = 200, hub.files.get(self.path), {}
        if hub.troubles.get(self.path):
            status, body = hub.troubles[self.path].pop(0), b'{"detail": "Later"}'
        elif key not in (None, f"Bearer {KEY}"):
            status, body = 401, b'{"detail": "Invalid key"}'
        elif body is None or (self.path in hub.private and key is None):
            status, body = 404, b'{"detail": "Not found"}'
        elif isinstance(body, str):
            status, body, headers = 302, b"", {"Location": body}
        self.send_response(status)
        kind = "text/html" if self.path.endswith("/") else "application/json"
        for name, value in {**headers, "Content-Type": kind, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


class LocalHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.versions, self.private, self.requests = {}, set(), []
        self.troubles = {}
        """The statuses with which a path answers before it works."""
        self.files = {}
        """`files` maps a path to its bytes, or to the address that it redirects to."""

    def publish(
        self, env_id, source, version="0.1.0", requires=("verifiers",), url_dependencies=(), day="2026-09-01", more=None
    ):
        """Returns the wheel's path. `more` holds further files for it."""
        name = env_id.split("/")[1]
        module = name.replace("-", "_")
        data = wheel(module, version, source, requires, more)
        digest = hashlib.sha256(data).hexdigest()
        path, index = f"/{env_id}/@{digest[:8]}/{module}-{version}-py3-none-any.whl", f"/{env_id}/install/simple/"
        self.files[path] = data
        link = f'<a href="{path}#sha256={digest}">{path.rpartition("/")[2]}</a>'.encode()
        self.files[f"{index}{name}/"] = self.files.get(f"{index}{name}/", b"") + link
        urls = {
            "wheel_url": self.url + path,
            "install_index_url": self.url + index,
            "url_dependencies": list(url_dependencies),
        }
        self._describe(env_id, version, {"visibility": "PUBLIC", **urls})
        versions = self.versions.setdefault(env_id, [])
        versions.append({"version": version, "created_at": f"{day}T12:00:00Z", "sha256": digest, "size": len(data)})
        self.files[f"/api/v1/environmentshub/{env_id}/versions"] = json.dumps({"data": {"versions": versions}}).encode()
        return path

    def publish_private(self, env_id, package_url, tracked=None):
        urls = {"package_url": package_url, "tracked_package_url": tracked}
        self.private |= self._describe(env_id, "0.3.0", {"visibility": "PRIVATE", **urls})

    def _describe(self, env_id, version, details):
        paths = {f"/api/v1/environmentshub/{env_id}/@{name}" for name in (version, "latest")}
        self.files |= dict.fromkeys(paths, json.dumps({"data": {"id": env_id, **details}}).encode())
        return paths


@contextmanager
def local_hub():
    with LocalHub() as hub:
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
