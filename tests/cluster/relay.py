"""A loopback TCP relay that can be cut."""

import contextlib
import select
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Pipe)
        self.port, self.target_port, self.is_cut = self.server_address[1], target_port, False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.is_cut = True
        self.shutdown()
        self.server_close()


class _Pipe(socketserver.BaseRequestHandler):
    def handle(self):
        target = ("127.0.0.1", self.server.target_port)
        with contextlib.suppress(OSError), socket.create_connection(target) as far:
            other = {self.request: far, far: self.request}
            while not self.server.is_cut:
                for source in select.select(list(other), [], [], 0.02)[0]:
                    if not (chunk := source.recv(65536)):
                        return
                    other[source].sendall(chunk)
