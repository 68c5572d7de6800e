"""A webhook on loopback that notes what it is sent, and answers as it is told."""

import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "T0-B0-s3cr3t"
SILENCE, RUBBISH = "silence", "rubbish"


@dataclass
class Post:
    path: str
    headers: dict
    json: dict
    received_s: float


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = hook.answers.pop(0) if hook.answers else 200
        hook.posts.append(Post(self.path, dict(self.headers), body, time.monotonic()))
        if answer == SILENCE:
            hook.released.wait()
        elif answer == RUBBISH:
            self.wfile.write(f"no HTTP for {self.path}\r\n".encode())
        else:
            status, headers = answer if isinstance(answer, tuple) else (answer, {})
            self.send_response(status, f"About {self.path}")
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

    def log_message(self, *arguments):
        pass


class Webhook(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/services/{SECRET}"
        self.answers = []
        """For the next posts: a status, a status with headers, SILENCE or RUBBISH. Then 200."""
        self.posts = []
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @property
    def lines(self):
        return [line for post in self.posts for line in post.json["text"].splitlines()]

    def __exit__(self, *exception):
        self.released.set()
        self.shutdown()
        self.server_close()
