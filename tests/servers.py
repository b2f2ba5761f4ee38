"""A loopback web server whose answers a test decides."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        length = int(self.headers["Content-Length"] or 0)
        self.body = json.loads(self.rfile.read(length)) if length else None
        self.server.seen.append(self)
        status, headers, answer = self.server.answer(self)
        if isinstance(answer, dict | list):
            answer, headers = json.dumps(answer), {"Content-Type": "application/json"} | headers
        answer = answer.encode() if isinstance(answer, str) else answer
        if isinstance(answer, bytes):
            answer, headers = [answer], {"Content-Length": len(answer)} | headers
        with suppress(ConnectionError):  # a client that has hit its limit hangs up
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            for part in answer if self.command != "HEAD" else ():
                self.wfile.write(part)

    do_POST = do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(answer):
    """`answer(request)` gives a status, headers, and text, bytes, a JSON value or an iterator of bytes."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.seen, server.answer, server.url = [], answer, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def chat(text):
    """A chat API's answer."""
    usage = {"prompt_tokens": 8, "completion_tokens": 2, "total_tokens": 10}
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
    return 200, {}, {"choices": [choice], "usage": usage}
