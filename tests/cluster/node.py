"""Runs a release's containers as processes, from what the API server holds.

A kubelet would give each its own files and address. Here paths move into a folder, and Services'
names become loopback ports; commands, variables, keys and configuration are the chart's.
"""

import base64
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import urllib.request

import yaml

from tests.cluster.relay import Relay
from tests.support.cluster import PATIENCE_SECONDS, process, wait_for_start
from tests.support.router import free_port
from tests.support.tools import need

_KVROUTER = """
import pathlib, sys
from router.membership.discovery import access
access.ACCOUNT = pathlib.Path(sys.argv.pop(1))
from api.commands.cli import main
main()
"""


def _moved(text, moves):
    pattern = "|".join(map(re.escape, sorted(moves, key=len, reverse=True))) or "(?!)"
    return re.sub(pattern, lambda found: moves[found[0]], text)


class Router:
    def __init__(self, child, port, admin_key, log):
        self.process, self.port, self.admin_key, self.log = child, port, admin_key, log

    def open(self, path, body=None, key=None, method=None):
        key = self.admin_key if key is None else key
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}",
            None if body is None else json.dumps(body).encode(),
            headers | ({"Authorization": f"Bearer {key}"} if key else {}),
            method=method,
        )
        return urllib.request.urlopen(request, timeout=PATIENCE_SECONDS)

    def text(self, path, body=None, key=None):
        with self.open(path, body, key) as reply:
            return reply.read().decode()

    def json(self, path, body=None, key=None):
        return json.loads(self.text(path, body, key))

    def workers(self, field="state"):
        return {worker["id"]: worker[field] for worker in self.json("/v1/workers")["workers"]}


class Node(contextlib.ExitStack):
    def __init__(self, namespace, folder):
        super().__init__()
        self.namespace, self.folder, self._services = namespace, folder, {}
        self.api_link = self.enter_context(Relay(namespace.cluster.port))

    def start_router(self, values):
        """Installs or upgrades the release `demo`, and starts one Pod of it."""
        port = free_port()
        self.namespace.install("demo", values | {"listen": {"host": "127.0.0.1", "port": port}})
        if "redis" in values and "demo-kvrouter-redis:6379" not in self._services:
            self._start_redis()
        pod, root = self._pod("demo-kvrouter"), self.folder / str(port)
        root.mkdir()
        (program, *args), env = self._launch(pod, root)
        assert program == "kvrouter"
        command = [sys.executable, "-c", _KVROUTER, self._account(pod, root), *args]
        self._services["demo-kvrouter:8080"] = f"127.0.0.1:{port}"

        def start_container():
            child = self.enter_context(process(command, root / "log", env=env, cwd=root))
            router = Router(child, port, env["KVROUTER_ADMIN_KEY"], root / "log")
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                path = pod["containers"][0][probe]["httpGet"]["path"]
                wait_for_start(lambda path=path: router.text(path, key=""), [child], router.log)
            return router

        self._start_container = start_container
        return start_container()

    def restart_container(self, router):
        """As after a crash: the last Pod keeps its volumes."""
        router.process.kill()
        router.process.wait()
        return self._start_container()

    def run_helm_test(self):
        pod = yaml.safe_load(self.namespace.helm("get", "hooks", "demo"))["spec"]
        (program, *args), env = self._launch(pod, self.folder)
        assert program == "python"
        return subprocess.run([sys.executable, *args], env=env, capture_output=True, text=True)

    def _start_redis(self):
        port, log = free_port(), self.folder / "redis.log"
        (program, *args), env = self._launch(self._pod("demo-kvrouter-redis"), self.folder)
        command = [need(program), *args, "--bind", "127.0.0.1", "--port", str(port)]
        child = self.enter_context(process(command, log, env=env, cwd=self.folder))
        wait_for_start(
            lambda: not socket.create_connection(("127.0.0.1", port)).close(), [child], log
        )
        self._services["demo-kvrouter-redis:6379"] = f"127.0.0.1:{port}"

    def _pod(self, deployment):
        return self.namespace.get("deployment", deployment)["spec"]["template"]["spec"]

    def _launch(self, pod, root):
        (container,) = pod["containers"]
        moves = self._services | self._mounts(pod, root)
        env = {name: _moved(value, moves) for name, value in self._variables(container)}
        words = [*container["command"], *container["args"]]
        command = [
            re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], _moved(w, moves)) for w in words
        ]
        return command, env | {
            "PATH": os.environ["PATH"],
            "HOME": str(root),
            "HF_HUB_OFFLINE": "1",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self.api_link.port),
        }

    def _mounts(self, pod, root):
        volumes = {volume["name"]: volume for volume in pod.get("volumes", ())}
        mounts = pod["containers"][0].get("volumeMounts", ())
        moves = {mount["mountPath"]: str(root / mount["name"]) for mount in mounts}
        for mount in mounts:
            folder = root / mount["name"]
            folder.mkdir()
            if source := volumes[mount["name"]].get("configMap"):
                files = self.namespace.call("GET", f"configmaps/{source['name']}")["data"]
                for name, text in files.items():
                    (folder / name).write_text(_moved(text, moves))
            if source := volumes[mount["name"]].get("secret"):
                files = self.namespace.call("GET", f"secrets/{source['secretName']}")["data"]
                for item in source["items"]:
                    (folder / item["path"]).write_bytes(base64.b64decode(files[item["key"]]))
        return moves

    def _variables(self, container):
        for variable in container["env"]:
            if "valueFrom" not in variable:
                yield variable["name"], variable.get("value", "")
                continue
            source = variable["valueFrom"]["secretKeyRef"]
            data = self.namespace.call("GET", f"secrets/{source['name']}")["data"]
            if source["key"] in data or not source.get("optional"):
                yield variable["name"], base64.b64decode(data[source["key"]]).decode()

    def _account(self, pod, root):
        folder = root / "account"
        if pod["automountServiceAccountToken"]:
            folder.mkdir()
            (folder / "token").write_text(self.namespace.token(pod["serviceAccountName"]))
            (folder / "ca.crt").write_text(self.namespace.cluster.certificate.read_text())
            (folder / "namespace").write_text(self.namespace.name)
        return folder
