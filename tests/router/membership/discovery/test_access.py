import subprocess
import sys
import tempfile

import pytest
import yaml

from router.errors import CannotStart
from router.membership.discovery import discoveries
from router.options import RouterOptions
from tests.support.cluster import following, until, write_kubeconfig

SERVER = {"server": "https://127.0.0.1:1"}
PLUGIN = """
import json, os, sys
request = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
print(json.dumps(request | {"status": {"token": open(os.environ["TOKEN_FILE"]).read().strip()}}))
"""


def plugin(code, command=sys.executable, **more):
    version = "client.authentication.k8s.io/v1"
    return {"exec": {"apiVersion": version, "command": command, "args": ["-c", code], **more}}


def refusal(**options):
    with pytest.raises(CannotStart) as caught:
        discoveries(RouterOptions(**{"discover_pods": "app=vllm"} | options))
    return str(caught.value)


def test_nothing_is_discovered_unless_asked():
    assert discoveries(RouterOptions()) == []


@pytest.mark.parametrize("source", ["file", "plugin"])
async def test_a_rotated_token_is_read_again(api, discover, tmp_path, source):
    token = tmp_path / "token"
    token.write_text("first\n")
    by_plugin = plugin(PLUGIN, env=[{"name": "TOKEN_FILE", "value": str(token)}])
    discovery = discover(user={"tokenFile": "token"} if source == "file" else by_plugin)
    async with following(discovery):
        await until(lambda: api.watches)
        api.token = "second"
        api.drop_watches()
        await until(lambda: "Renew the router's token" in (discovery.error or ""))
        token.unlink()
        await until(lambda: "Renew" not in discovery.error)
        token.write_text("second\n")
        await until(lambda: api.watches)
    assert api.requests[-1].headers["Authorization"] == "Bearer second"


async def test_switching_context_does_not_move_a_running_router(api, discover, tmp_path):
    discovery, path = discover(), tmp_path / "kubeconfig"
    path.write_text(path.read_text().replace("current-context: test", "current-context: other"))
    async with following(discovery) as lists:
        await until(lambda: lists or discovery.error)
    assert lists == [{}]


async def test_a_kubeconfig_saved_on_windows_is_read_or_asked_for_in_utf8(api, tmp_path):
    path = write_kubeconfig(tmp_path / "config", {"server": api.url}, {"token": api.token})
    text = path.read_text()
    path.write_text(text, encoding="utf-16")
    assert "in UTF-8" in refusal(kubeconfig=path)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    (discovery,) = discoveries(RouterOptions(discover_pods="app=vllm", kubeconfig=path))
    async with following(discovery) as lists:
        await until(lambda: lists or discovery.error)
    assert lists == [{}]


async def test_the_files_of_the_kubeconfig_variable_are_merged(api, tmp_path, monkeypatch):
    shared = write_kubeconfig(tmp_path / "shared", {"server": api.url}, {"token": "overridden"})
    shared.write_text(shared.read_text().replace("current-context: test", "current-context: other"))
    users = [{"name": "u", "user": {"token": api.token}}]
    (tmp_path / "own").write_text(yaml.safe_dump({"users": users, "current-context": "test"}))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/absent:{tmp_path}/own:{tmp_path}/shared")
    (discovery,) = discoveries(RouterOptions(discover_pods="app=vllm"))
    async with following(discovery) as lists:
        await until(lambda: lists or discovery.error)
    assert lists == [{}]


def test_the_home_folders_kubeconfig_is_the_last_resort(tmp_path):
    assert "set --kubeconfig" in refusal()
    (tmp_path / ".kube").mkdir()
    write_kubeconfig(tmp_path / ".kube" / "config", SERVER, {"token": "t"})
    options = RouterOptions(discover_pods="app=vllm", discover_dns="localhost:8000")
    assert [source.name for source in discoveries(options)] == ["pods", "dns"]


def test_the_kubeconfig_library_is_not_loaded_until_it_is_needed():
    code = "import sys, router.membership.discovery; sys.exit('kubernetes_asyncio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_pod_without_its_token_is_told_to_mount_it(monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert "automountServiceAccountToken" in refusal()


@pytest.mark.parametrize(
    ("cluster", "user", "cause"),
    [
        ({}, {}, "no valid kubeconfig"),
        ({"tls-server-name": "k"}, {}, "no https:// URL"),
        ({"server": "127.0.0.1:1"}, {}, "no https:// URL"),
        (SERVER | {"certificate-authority": "absent"}, {}, "does not exist"),
        (SERVER | {"certificate-authority-data": "YWJj"}, {}, "not a PEM certificate"),
        (SERVER, {"client-key-data": "s3cret!"}, "no valid kubeconfig"),
        (SERVER, {"client-certificate-data": "YWJj"}, "no unencrypted PEM pair"),
        (SERVER, {"token": "s3cret\nmore"}, "not one line"),
        (SERVER, {"auth-provider": {"name": "oidc"}}, "not supported"),
        (SERVER, {"username": "u", "password": "s3cret"}, "not supported"),
        (SERVER, {"token": "s3cret", "as": "viewer"}, "not supported"),
        (SERVER, plugin("", command="./absent"), "{folder}/absent cannot be used"),
        (SERVER, plugin("raise SystemExit('s3cret')"), "process returned 1"),
        (SERVER, plugin("print('s3cret')"), "failed to decode process output"),
    ],
)
def test_a_kubeconfig_that_cannot_work_is_refused_without_its_secrets(
    tmp_path, caplog, monkeypatch, cluster, user, cause
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    message = refusal(kubeconfig=write_kubeconfig(tmp_path / "config", cluster, user))
    assert cause.format(folder=tmp_path) in message
    assert "s3cret" not in message + caplog.text
    assert [file.name for file in tmp_path.iterdir()] == ["config"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("token: [s3cret", "is no valid kubeconfig"),
        ("- s3cret", "is no valid kubeconfig"),
        ("", "is no valid kubeconfig"),
        ("kind: Config", "has no current-context"),
        ("current-context: gone", "name gone"),
    ],
)
def test_a_file_that_is_no_kubeconfig_is_refused(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    message = refusal(kubeconfig=tmp_path / "config")
    assert cause in message
    assert "s3cret" not in message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"discover_pods": " "}, "needs a label selector"),
        ({"discover_namespace": "../secrets"}, "is no namespace's name"),
        ({"discover_pods": None}, "--kubeconfig needs --discover-pods"),
        ({"discover_pool": "llama"}, "drop --discover-pods"),
        ({"discover_pods": None, "discover_pool": "llm/llama"}, "goes in --discover-namespace"),
        ({"discover_pods": None, "discover_pool": ""}, "needs an InferencePool's name"),
        ({"discover_dns": "engines:70000"}, "ports run from 1 to 65535"),
        ({"discover_dns": "a..b:8000"}, "needs a host name"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, options, cause):
    kubeconfig = write_kubeconfig(tmp_path / "config", SERVER, {})
    assert cause in refusal(kubeconfig=kubeconfig, **options)
