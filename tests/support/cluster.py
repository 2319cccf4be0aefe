"""A real Kubernetes API server and etcd on loopback. No kubelet: tests write Pods' status."""

import asyncio
import contextlib
import json
import os
import secrets
import ssl
import subprocess
import time
import urllib.error
import urllib.request

import yaml

from tests.support.router import free_port
from tests.support.tools import ROOT, need

CHART = ROOT / "charts" / "kvrouter"
PATIENCE_SECONDS = 60


def wait_for(condition, explain=lambda: ""):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it never happened\n{explain()}"
        time.sleep(0.05)
    return result


def wait_for_start(is_ready, children, log):
    def is_up():
        assert all(child.poll() is None for child in children), log.read_text()[-2000:]
        with contextlib.suppress(OSError):
            return is_ready()

    wait_for(is_up, lambda: log.read_text()[-2000:])


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():
            await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def following(discovery):
    """Runs a discovery, and yields the growing list of what it publishes, each by worker id."""
    lists = []
    task = asyncio.create_task(
        discovery.run(lambda found: lists.append({one.spec.id: one for one in found}))
    )
    try:
        yield lists
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


class Refused(Exception):
    """A program's complaint."""


def run(program, *args, stdin=None, env=None):
    command = [need(program), *map(str, args)]
    done = subprocess.run(
        command, input=stdin, env=env, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    if done.returncode:
        raise Refused(done.stdout + done.stderr)
    return done.stdout


def render(values=None, release="demo", namespace="llm"):
    """The chart's objects, without a cluster."""
    text = run(
        "helm", "template", release, CHART, "-n", namespace, "-f-", stdin=json.dumps(values or {})
    )
    return list(filter(None, yaml.safe_load_all(text)))


def only(objects, kind, name=None):
    (found,) = [o for o in objects if o["kind"] == kind and name in (None, o["metadata"]["name"])]
    return found


def write_kubeconfig(path, cluster, user, namespace="llm"):
    config = {
        "current-context": "test",
        "contexts": [
            {"name": "test", "context": {"cluster": "c", "user": "u", "namespace": namespace}}
        ],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": user}],
    }
    path.write_text(yaml.safe_dump(config))
    return path


def make_certificate(folder, name, subject):
    """Self-signed, and so its own authority."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
        *("-nodes", "-days", "2", "-subj", subject, "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-out", certificate, "-keyout", key),
    )
    return certificate, key


@contextlib.contextmanager
def process(command, log, **options):
    with log.open("ab") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield child
    finally:
        child.kill()
        child.wait()


class Cluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.port, self.token = folder, free_port(), secrets.token_hex()
        self.url = f"https://127.0.0.1:{self.port}"
        self.certificate, self._key = make_certificate(folder, "server", "/CN=server")
        self.client = make_certificate(folder, "client", "/CN=client/O=system:masters")
        self._tls = ssl.create_default_context(cafile=self.certificate)
        server = {"server": self.url, "certificate-authority": str(self.certificate)}
        kubeconfig = write_kubeconfig(folder / "admin.yaml", server, {"token": self.token})
        self._env = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(kubeconfig)}

    def start(self):
        clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")
        etcd = [
            *(need("etcd"), "--data-dir=db", f"--initial-cluster=default={peers}"),
            *(f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
        ]
        api = [
            *(need("kube-apiserver"), f"--etcd-servers={clients}", f"--secure-port={self.port}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *(f"--tls-cert-file={self.certificate}", f"--tls-private-key-file={self._key}"),
            *("--token-auth-file=tokens.csv", f"--client-ca-file={self.client[0]}"),
            *("--authorization-mode=RBAC", "--anonymous-auth=false"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=127.1.0.0/24"),
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self.certificate}",
            f"--service-account-signing-key-file={self._key}",
        ]
        log = self.folder / "cluster.log"
        children = [
            self.enter_context(process(command, log, cwd=self.folder, env=self._env))
            for command in (etcd, api)
        ]
        wait_for_start(lambda: self.call("GET", "/readyz") == "ok", children, log)
        return self

    def call(self, method, path, body=None, token=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = urllib.request.Request(
            self.url + path,
            None if body is None else json.dumps(body).encode(),
            {"Authorization": f"Bearer {token or self.token}", "Content-Type": kind},
            method=method,
        )
        with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS, context=self._tls) as reply:
            text = reply.read().decode()
        return json.loads(text) if text.startswith("{") else text

    def run(self, program, *args, stdin=None):
        return run(program, *args, stdin=stdin, env=self._env)

    def namespace(self, **labels):
        name = f"test-{secrets.token_hex(4)}"
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        namespace = Namespace(self, name)
        namespace.call("POST", "serviceaccounts", {"metadata": {"name": "default"}})
        return namespace


class Namespace:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name

    def call(self, method, path, body=None, token=None):
        return self.cluster.call(method, f"/api/v1/namespaces/{self.name}/{path}", body, token)

    def kubectl(self, *args, stdin=None):
        return self.cluster.run("kubectl", "-n", self.name, *args, stdin=stdin)

    def helm(self, *args, stdin=None):
        return self.cluster.run("helm", "-n", self.name, *args, stdin=stdin)

    def install(self, release, values=None):
        """Installs or upgrades, and returns what Helm prints."""
        values = json.dumps(values or {})
        return self.helm("upgrade", "--install", release, CHART, "-f-", stdin=values)

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "-o", "json"))

    def token(self, account):
        reply = self.call("POST", f"serviceaccounts/{account}/token", {"spec": {}})
        return reply["status"]["token"]

    def may(self, token, method, path):
        try:
            self.call(method, path, token=token)
        except urllib.error.HTTPError as error:
            return error.code not in (401, 403)
        return True

    def add_pod(self, name, annotations=None, *, app="vllm", **status):
        metadata = {"name": name, "labels": {"app": app}, "annotations": annotations}
        # A Pod on no node would be deleted at once, without terminating first.
        spec = {"nodeName": "node", "containers": [{"name": "engine", "image": "unused"}]}
        self.call("POST", "pods", {"metadata": metadata, "spec": spec})
        self.set_status(name, **status)

    def set_status(self, name, *, ready=True, restarts=0, address="127.0.0.1"):
        container = {"name": "engine", "image": "unused", "ready": ready, "restartCount": restarts}
        status = {
            "phase": "Running",
            "podIP": address,
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [container],
        }
        self.call("PATCH", f"pods/{name}/status", {"status": status})

    def terminate_pod(self, name):
        self.call("DELETE", f"pods/{name}?gracePeriodSeconds=600")

    def delete_pod(self, name):
        self.call("DELETE", f"pods/{name}?gracePeriodSeconds=0")
