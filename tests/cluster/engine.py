"""Just enough of vLLM to be discovered, and to say who answered."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.events import stored_prompt
from tests.support.publisher import Publisher


class Engine(ThreadingHTTPServer):
    def __init__(self, name):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name, self.publisher, self.keys = name, Publisher(), set()
        self.annotations = {"kvrouter.io/port": str(self.server_port)}
        self.may_finish = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def store(self, tokens):
        self.publisher.wait_for_subscriber()
        self.publisher.publish(stored_prompt(tokens))

    def __exit__(self, *_):
        self.may_finish.set()
        self.shutdown()
        self.server_close()
        self.publisher.close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        publisher = self.server.publisher
        sockets = {"endpoint": publisher.endpoint, "replay_endpoint": publisher.replay_endpoint}
        pages = {
            "/health": {},
            "/v1/models": {"data": [{"id": "m", "owned_by": "vllm"}]},
            "/kv_event_sources": {"0": sockets},
        }
        self._reply(pages.get(self.path))

    def do_POST(self):
        body = json.loads(self._read_body())
        if self.path != "/v1/completions":
            return self._reply(None)
        self.server.keys.add(self.headers["Authorization"])
        usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": 1}
        usage["prompt_tokens_details"] = {"cached_tokens": 0}
        answer = {"choices": [{"index": 0, "text": self.server.name}], "usage": usage}
        return self._stream(answer) if body.get("stream") else self._reply(answer)

    def _read_body(self):
        if length := self.headers["Content-Length"]:
            return self.rfile.read(int(length))
        body = b""  # Behind a gateway, the body comes in chunks.
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _reply(self, body):
        payload = json.dumps(body).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(payload)))
        self.end_headers()
        self.wfile.write(payload)

    def _stream(self, answer):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps({'choices': answer['choices']})}\n\n".encode())
        self.server.may_finish.wait()
        self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass
