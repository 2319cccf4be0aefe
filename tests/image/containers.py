"""Starts an image with a Pod's command, user, mounts and read-only root, on the host's network."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.cluster import process, run, wait_for


class ContainerSpec(NamedTuple):
    image: str
    command: list[str]
    env: dict[str, str]
    user: int
    group: int
    mounts: dict[str, Path]
    """The host's folder for each of the container's."""


class RunningContainer(NamedTuple):
    process: subprocess.Popen
    """It exits as the container's first process does."""
    terminate: object


def running_container(builder, spec, log):
    return _under_buildah(spec, log) if builder == "buildah" else _under_engine(builder, spec, log)


@contextlib.contextmanager
def _under_engine(engine, spec, log):
    name = f"kvrouter-check-{os.getpid()}"
    command = [
        *(engine, "run", "--rm", "--pull=never", f"--name={name}", "--network=host"),
        *("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
        f"--user={spec.user}:{spec.group}",
        *(f"--env={variable}={value}" for variable, value in spec.env.items()),
        *(f"--volume={folder}:{path}:z" for path, folder in spec.mounts.items()),
        *(f"--entrypoint={spec.command[0]}", spec.image, *spec.command[1:]),
    ]
    try:
        with process(command, log) as child:
            yield RunningContainer(child, lambda: run(engine, "kill", "--signal=TERM", name))
    finally:
        subprocess.run([engine, "rm", "--force", name], capture_output=True)


@contextlib.contextmanager
def _under_buildah(spec, log):
    """`buildah run` gives neither PID 1 nor a read-only root, so this makes them. It needs root."""
    name = run("buildah", "from", "--pull-never", spec.image).strip()
    try:
        root = Path(run("buildah", "mount", name).strip())
        image = json.loads(run("buildah", "inspect", "--type=image", spec.image))
        env = dict(pair.split("=", 1) for pair in image["OCIv1"]["config"]["Env"]) | spec.env
        script = " && ".join(shlex.join(map(str, step)) for step in _steps(spec, root, env))
        command = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c", script]
        with process(command, log) as child:
            children = Path(f"/proc/{child.pid}/task/{child.pid}/children")
            first = int(wait_for(children.read_text))
            yield RunningContainer(child, lambda: os.kill(first, signal.SIGTERM))
    finally:
        run("buildah", "rm", name)


def _steps(spec, root, env):
    yield "mount", "--bind", root, root
    for path, folder in spec.mounts.items():
        yield "mkdir", "-p", f"{root}{path}"
        yield "mount", "--bind", folder, f"{root}{path}"
    for device in ("/dev/null", "/dev/urandom"):
        yield "touch", f"{root}{device}"
        yield "mount", "--bind", device, f"{root}{device}"
    yield "mount", "-t", "proc", "proc", root / "proc"
    yield "mount", "-o", "remount,bind,ro", root
    yield (
        *("exec", "chroot", root, "/usr/bin/setpriv", f"--reuid={spec.user}"),
        *(f"--regid={spec.group}", "--clear-groups", "--no-new-privs", "--bounding-set=-all"),
        *("/usr/bin/env", "-i", *(f"{name}={value}" for name, value in env.items())),
        *spec.command,
    )
