"""A loopback server with the part of the Hub's HTTP API that the real client needs to push and load a model."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_secret_of_the_tests"
# `TOKEN` has no write access in this namespace, but can open pull requests there.
READ_ONLY_NAMESPACE = "strangers"


def compute_digest(content):
    return hashlib.sha1(content).hexdigest()


def compute_commit_hash(files):
    return compute_digest(repr(sorted((name, compute_digest(content)) for name, content in files.items())).encode())


class Hub(ThreadingHTTPServer):
    """`repos[repo_id][revision][file_name]` holds a file's bytes. A pull request is the revision `refs/pr/1`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.commits = {}
        self.private = set()
        self.refuse_commits = set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, repo_id, directory):
        self.repos[repo_id] = {"main": {path.name: path.read_bytes() for path in directory.iterdir()}}


class HubRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_body(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    @property
    def is_authenticated(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def do_POST(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if url.path == "/api/validate-yaml":
            return self.send_body({})
        if not self.is_authenticated:
            return self.send_body({"error": "Invalid token"}, 401)
        if url.path == "/api/repos/create":
            return self.create_repository(json.loads(body))
        repo_id, action, revision = re.fullmatch(r"/api/models/([^/]+/[^/]+)/([^/]+)/(.+)", url.path).groups()
        revision = unquote(revision)
        is_pull_request = "create_pr" in parse_qs(url.query)
        if repo_id.startswith(f"{READ_ONLY_NAMESPACE}/") and not is_pull_request:
            return self.send_body({"error": "No write access"}, 403)
        branches = self.server.repos[repo_id]
        if action == "branch":
            branches.setdefault(revision, dict(branches["main"]))
            return self.send_body({})
        if action == "preupload":
            upload_mode = {"uploadMode": "regular", "shouldIgnore": False}
            files = [{"path": file["path"], **upload_mode} for file in json.loads(body)["files"]]
            return self.send_body({"files": files})
        return self.create_commit(repo_id, revision, body, is_pull_request)

    def create_repository(self, request):
        hub = self.server
        repo_id = f"{request.get('organization') or 'me'}/{request['name']}"
        if repo_id.startswith(f"{READ_ONLY_NAMESPACE}/"):
            return self.send_body({"error": "No write access"}, 403)
        if repo_id not in hub.repos and (request.get("private") or request.get("visibility") == "private"):
            hub.private.add(repo_id)
        hub.repos.setdefault(repo_id, {"main": {}})
        return self.send_body({"url": f"{hub.url}/{repo_id}"})

    def create_commit(self, repo_id, revision, body, is_pull_request):
        hub = self.server
        if repo_id in hub.refuse_commits:
            return self.send_body({"error": "Storage is full"}, 403)
        files = dict(hub.repos[repo_id][revision])
        for operation in map(json.loads, body.splitlines()):
            if operation["key"] == "file":
                files[operation["value"]["path"]] = base64.b64decode(operation["value"]["content"])
            elif operation["key"] == "deletedFile":
                del files[operation["value"]["path"]]
        hub.repos[repo_id]["refs/pr/1" if is_pull_request else revision] = files
        commit_hash = compute_commit_hash(files)
        response = {"commitUrl": f"{hub.url}/{repo_id}/commit/{commit_hash}", "commitOid": commit_hash}
        if is_pull_request:
            response["pullRequestUrl"] = f"{hub.url}/{repo_id}/discussions/1"
        return self.send_body(response)

    def do_GET(self):
        hub = self.server
        route = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/([^/]+)/?(.*))?"
        match = re.fullmatch(route, urlsplit(self.path).path)
        repo_id, action, revision, name = match.groups() if match else [None] * 4
        if repo_id not in hub.repos or (repo_id in hub.private and not self.is_authenticated):
            return self.send_body({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        revision = unquote(revision or "main")
        files = hub.repos[repo_id].get(revision, hub.commits.get(revision))
        if files is None:
            return self.send_body({"error": "Revision not found"}, 404, X_Error_Code="RevisionNotFound")
        commit_hash = compute_commit_hash(files)
        hub.commits[commit_hash] = files
        if name and name not in files:
            headers = {"X_Error_Code": "EntryNotFound", "X_Repo_Commit": commit_hash}
            return self.send_body({"error": "Entry not found"}, 404, **headers)
        if action == "resolve":
            return self.send_body(files[name], ETag=f'"{compute_digest(files[name])}"', X_Repo_Commit=commit_hash)
        if action == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(content), "oid": compute_digest(content)}
                for path, content in files.items()
            ]
            return self.send_body(entries)
        siblings = [{"rfilename": path} for path in files]
        return self.send_body(
            {"id": repo_id, "sha": commit_hash, "private": repo_id in hub.private, "siblings": siblings}
        )

    do_HEAD = do_GET
