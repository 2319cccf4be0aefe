"""Starts a built image as the chart does, with the picker on. `make image-check` runs this."""

import asyncio
import base64
import os

import pytest

from tests.image.containers import ContainerSpec, running_container
from tests.support.cluster import only, render
from tests.support.engines import COMPLETIONS, ending_when, words
from tests.support.envoy import EnvoyConfig, running_envoy
from tests.support.ext_proc import health
from tests.support.router import Client, eventually, free_port

pytestmark = pytest.mark.slow


def container_spec(objects, folder):
    pod = only(objects, "Deployment")["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    secret = only(objects, "Secret")["data"]
    env = {}
    for variable in container["env"]:
        if "value" in variable:
            env[variable["name"]] = variable["value"]
        elif encoded := secret.get(variable["valueFrom"]["secretKeyRef"]["key"]):
            env[variable["name"]] = base64.b64decode(encoded).decode()
    mounts = {mount["mountPath"]: folder / mount["name"] for mount in container["volumeMounts"]}
    for volume in mounts.values():
        volume.mkdir()
        volume.chmod(0o777)  # An emptyDir has this mode.
    for name, text in only(objects, "ConfigMap")["data"].items():
        (folder / "config" / name).write_text(text)
    security = pod["securityContext"]
    command = container["command"] + container["args"]
    return ContainerSpec(
        os.environ["IMAGE"], command, env, security["runAsUser"], security["runAsGroup"], mounts
    )


async def test_the_image_proxies_picks_and_drains(start_worker, cleanup, tmp_path):
    may_finish = asyncio.Event()
    worker = await start_worker(routes={COMPLETIONS: ending_when(may_finish)})
    port, picker_port, health_port, envoy_port = (free_port() for _ in range(4))
    values = {
        "workers": [worker.url],
        "listen": {"host": "127.0.0.1", "port": port},
        "picker": {"enabled": True, "port": picker_port, "healthPort": health_port},
        "extraEnv": [{"name": "HF_HUB_OFFLINE", "value": "1"}],
    }
    spec = container_spec(render(values), tmp_path)
    log = tmp_path / "container.log"
    container = cleanup.enter_context(running_container(os.environ["BUILDER"], spec, log))
    cleanup.callback(lambda: print(log.read_text()))
    cleanup.enter_context(running_envoy(EnvoyConfig(envoy_port, picker_port), tmp_path / "envoy"))
    router = Client(f"http://127.0.0.1:{port}", spec.env["KVROUTER_ADMIN_KEY"])
    gateway = Client(f"http://127.0.0.1:{envoy_port}")
    for client in (router, gateway):
        await cleanup.enter_async_context(client.http)

    await router.ready()
    assert await health(health_port, "readiness") == "SERVING"
    assert b"<html" in (await router.get("/")).body
    assert (await router.chat(words(100))).overlap == 0
    assert (await gateway.chat(words(100))).overlap == 96

    body = {"model": "demo", "prompt": [1, 2, 3], "stream": True}
    streams = [await client.http.post(COMPLETIONS, json=body) for client in (router, gateway)]
    container.terminate()
    await router.until(lambda: health(health_port, "readiness"), "NOT_SERVING")
    may_finish.set()
    for response in streams:
        assert (await response.read()).endswith(b"data: [DONE]\n\n")
    await eventually(lambda: container.process.poll() is not None)
    assert container.process.returncode == 0
    assert "Traceback" not in log.read_text()
