"""Web services on loopback, in place of real ones."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def web_server(answer):
    """`answer(path, headers, body)` returns a status and a body. Yields the address and the requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            requests.append((self.path, body))
            status, reply = answer(self.path, self.headers, body)
            reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def file_server(files):
    def answer(path, headers, _):
        if path not in files:
            return 404, b""
        first, last = map(int, re.findall(r"\d+", headers["Range"]))
        return (206, files[path][first : last + 1]) if first < len(files[path]) else (416, b"")

    return web_server(answer)


def hugging_face_hub():
    def answer(path, headers, body):
        base = f"http://{headers['Host']}"
        if headers["Authorization"] != "Bearer right":
            return 401, {"error": "Invalid credentials"}
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return 200, {
                "files": [
                    {"path": one["path"], "uploadMode": "regular", "shouldIgnore": False} for one in files
                ]
            }
        commit = {"commitUrl": f"{base}/ann/model/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 200, {"name": "ann", "url": f"{base}/ann/model", **commit}

    return web_server(answer)


def weights_and_biases():
    project = {"name": "swarms", "entity": {"name": "ann"}}
    bucket = {"id": "1", "name": "run", "displayName": "run", "project": project}
    data = {"viewer": {"id": "1", "entity": "ann", "username": "ann", "flags": "{}", "teams": {"edges": []}}}
    data |= {
        "model": {"bucket": None},
        "upsertBucket": {"bucket": bucket, "inserted": True},
        "serverInfo": {"features": []},
    }

    def answer(path, headers, body):
        if b"createRunFiles" in body:
            names = json.loads(body)["variables"]["files"]
            files = [{"name": name, "uploadUrl": f"http://{headers['Host']}/files"} for name in names]
            return 200, {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}}
        return 200, {"data": data} if "graphql" in path else {}

    return web_server(answer)
