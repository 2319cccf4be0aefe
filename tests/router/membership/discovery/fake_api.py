"""An API server with faults that a real one cannot be asked for. tests/cluster has the real one."""

import asyncio
import contextlib
import json

from aiohttp import web


def pod(name, annotations=None, *, ready=True, ip="127.0.0.2", uid="1", restarts=None, **metadata):
    restarts = {"sidecar": 0, "engine": 0} | (restarts or {})
    annotations = {f"kvrouter.io/{key}": value for key, value in (annotations or {}).items()}
    return {
        "metadata": {"name": name, "uid": uid, "annotations": annotations, **metadata},
        "spec": {
            "containers": [
                {"name": "sidecar"},
                {"name": "engine", "ports": [{"containerPort": 8000}]},
            ]
        },
        "status": {
            "phase": "Running",
            **({"podIP": ip} if ip else {}),
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [{"name": n, "restartCount": r} for n, r in restarts.items()],
        },
    }


class FakeApi:
    def __init__(self):
        self.app = web.Application()
        self.app.router.add_get("/api/v1/namespaces/{namespace}/pods", self._answer)
        self.token, self.pods, self.requests, self.watches = "first", {}, [], []
        self.refuse = lambda query: None
        self.refusal_headers = {}
        self.pool = None
        self.pool_watches = []
        self.refuse_pool = lambda query: None
        pools = "/apis/inference.networking.k8s.io/v1/namespaces/{namespace}/inferencepools"
        self.app.router.add_get(pools, self._answer_pool)

    def put_pool(self, labels, ports, **more):
        spec = {"selector": {"matchLabels": labels}, "targetPorts": [{"number": n} for n in ports]}
        self.pool = {"spec": spec, **more}
        self._send_pool("MODIFIED")

    def delete_pool(self):
        self._send_pool("DELETED")
        self.pool = None

    def _send_pool(self, kind):
        for watch in self.pool_watches:
            watch.put_nowait(json.dumps({"type": kind, "object": self.pool}).encode())

    def put(self, pod):
        self.pods[pod["metadata"]["name"]] = pod
        self.send({"type": "MODIFIED", "object": pod})

    def delete(self, name):
        self.send({"type": "DELETED", "object": self.pods.pop(name)})

    def send(self, event):
        for watch in self.watches:
            watch.put_nowait(event if isinstance(event, bytes) else json.dumps(event).encode())

    def drop_watches(self):
        for watches in (self.watches, self.pool_watches):
            while watches:
                watches.pop().put_nowait(None)

    async def _answer_pool(self, request):
        if status := self.refuse_pool(request.query):
            return web.Response(status=status)
        if "watch" in request.query:
            return await self._watch(request, self.pool_watches)
        items = [self.pool] if self.pool else []
        return web.json_response({"metadata": {"resourceVersion": "7"}, "items": items})

    async def _answer(self, request):
        self.requests.append(request)
        query = request.query
        is_known = request.headers.get("Authorization") == f"Bearer {self.token}"
        if status := self.refuse(query) if is_known else 401:
            refusal = {"code": status, "message": "not now"}
            return web.json_response(refusal, status=status, headers=self.refusal_headers)
        if "watch" in query:
            return await self._watch(request, self.watches)
        start = int(query.get("continue", 0))
        end, pods = start + int(query["limit"]), list(self.pods.values())
        metadata = {"resourceVersion": "7", **({"continue": str(end)} if end < len(pods) else {})}
        return web.json_response({"metadata": metadata, "items": pods[start:end]})

    async def _watch(self, request, watches):
        """Never ends by itself, like a connection that has died without a word."""
        response, lines = web.StreamResponse(), asyncio.Queue()
        watches.append(lines)
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            while (line := await lines.get()) is not None:
                await response.write(line + b"\n")
        return response
