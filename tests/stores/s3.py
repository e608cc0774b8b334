"""MinIO on loopback, with a user who is limited to one prefix, behind a relay that can count and lose bytes."""

import json
import re
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from tests.e2e.test_platforms import free_port, run, server

BUCKET, PREFIX = "lake", "team"
USER, PASSWORD = "nightly", "not-a-secret"
POLICY = [
    {"Action": ["s3:*Object", "s3:*MultipartUpload*"], "Resource": [f"arn:aws:s3:::{BUCKET}/{PREFIX}/*"]},
    {
        "Action": ["s3:ListBucket"],
        "Resource": [f"arn:aws:s3:::{BUCKET}"],
        "Condition": {"StringLike": {"s3:prefix": [f"{PREFIX}/*"]}},
    },
]


class S3:
    url = f"s3a://{BUCKET}/{PREFIX}"

    def __init__(self, programs, folder, port, relay):
        self._programs, self._folder, self._port, self.relay = programs, folder, port, relay
        self.disk = folder / "data" / BUCKET / PREFIX  # where each object shows, under its own name
        settings = {
            "endpoint": f"http://127.0.0.1:{relay.server_address[1]}",
            "endpoint.region": "us-east-1",
            "path.style.access": "true",
            "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
            "access.key": USER,
            "secret.key": PASSWORD,
        }
        self.settings = {f"hadoop.fs.s3a.{key}": value for key, value in settings.items()}

    def mc(self, *words):
        root = f"http://root:{PASSWORD}@127.0.0.1:{self._port}"
        command = self._programs / "mc", "--config-dir", self._folder / "mc", *words
        return run(*command, cwd=self._folder, MC_HOST_here=root, MC_UPDATE="off")

    def upload(self, file, name):
        self.mc("cp", file, f"here/{BUCKET}/{PREFIX}/{name}")
        return f"{self.url}/{name}"

    def download(self, name, folder):
        self.mc("mirror", f"here/{BUCKET}/{PREFIX}/{name}", folder)
        return folder


@contextmanager
def s3_server(programs, folder):
    port, quiet = free_port(), {f"MINIO_{name}": "off" for name in ("UPDATE", "BROWSER", "CALLHOME_ENABLE")}
    command = programs / "minio", "server", "data", "--address", f"127.0.0.1:{port}", "--certs-dir", "certs"
    root = {"MINIO_ROOT_USER": "root", "MINIO_ROOT_PASSWORD": PASSWORD}
    with server(*command, log=folder / "log", ready="API:", **root, **quiet), Relay(port) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        s3, statements = S3(programs, folder, port, relay), [{"Effect": "Allow"} | each for each in POLICY]
        (folder / "policy.json").write_text(json.dumps({"Version": "2012-10-17", "Statement": statements}))
        s3.mc("mb", f"here/{BUCKET}")
        s3.mc("admin", "user", "add", "here", USER, PASSWORD)
        s3.mc("admin", "policy", "create", "here", "prefix", "policy.json")
        s3.mc("admin", "policy", "attach", "here", "prefix", "--user", USER)
        try:
            yield s3
        finally:
            relay.shutdown()


class Relay(socketserver.ThreadingTCPServer):
    """`before_reply` is told each request that has succeeded, and says whether the client gets to hear of it."""

    daemon_threads, request_queue_size = True, 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target, self.sizes, self.before_reply = target, [], lambda request: True


class _Connection(socketserver.BaseRequestHandler):
    line = ""

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as store, suppress(OSError):
            for end in (store, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._send_requests, args=[store], daemon=True).start()
            while data := store.recv(1 << 16):
                if data.startswith(b"HTTP/1.1 20") and not self.server.before_reply(self.line):
                    return
                self.server.sizes.append(len(data))
                self.request.sendall(data)

    def _send_requests(self, store):
        with suppress(OSError):
            while data := self.request.recv(1 << 16):
                if request := re.match(rb"([A-Z]+ /\S*) HTTP/1.1", data):
                    self.line = request[1].decode()
                store.sendall(data)
        with suppress(OSError):
            store.shutdown(socket.SHUT_RDWR)
