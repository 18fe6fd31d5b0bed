"""A mock of an OpenAI-compatible server, which plays the faults that real ones have."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    headers: dict
    body: dict

    @property
    def prompt(self):
        return self.body["messages"][0]["content"]

    @property
    def text(self):
        return self.prompt.split('Comment: "')[1].split('"\n')[0]

    @property
    def is_trial(self):
        return self.text == "Good morning, all!"


def completion(content, chances=None, finish_reason="stop", refusal=None):
    """``chances`` are of the first token, the likeliest first."""
    top = [{"token": token, "logprob": math.log(p)} for token, p in (chances or {}).items()]
    choice = {
        "index": 0,
        "finish_reason": finish_reason,
        "message": {"role": "assistant", "content": content, "refusal": refusal},
        "logprobs": {"content": [top[0] | {"top_logprobs": top}]} if top else None,
    }
    return 200, {"id": "1", "object": "chat.completion", "model": "mock", "choices": [choice]}, {}


def yes_with(probability):
    chances = sorted({"Yes": probability, "No": 1 - probability}.items(), key=lambda x: -x[1])
    return completion(chances[0][0], dict(chances))


def error(status, message, **headers):
    return status, {"error": {"message": message}}, {"retry-after-ms": "1"} | headers


def finds_awful(request):
    return yes_with(0.9 if "awful" in request.text else 0.1)


class ChatServer(ThreadingHTTPServer):
    """``play`` takes a request, and gives a status, a body and headers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.play, self.requests = finds_awful, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def texts(self):
        """The user's texts that came, in order."""
        return [each.text for each in self.requests if not each.is_trial]

    def handle_error(self, *_):
        """A client that has timed out or was killed is no longer there."""


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        request = Request({name.lower(): value for name, value in self.headers.items()}, body)
        self.server.requests.append(request)
        status, reply, headers = self.server.play(request)
        data = reply.encode() if isinstance(reply, str) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in ({"content-type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
