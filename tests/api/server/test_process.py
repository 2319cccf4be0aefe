"""HTTPS, signals, and the route that tells whether any worker can serve."""

import asyncio
import shutil
import signal
import ssl
import subprocess
import sys

import aiohttp
import pytest

from api.commands.serve import running
from api.server.settings import Settings
from api.server.tls import load_certificate
from router.errors import CannotStart
from tests.support.router import eventually, run_command, until_passes
from tests.support.tools import ROOT, need


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=router"
    for name, lock in (("a", "-nodes"), ("b", "-nodes"), ("locked", "-passout pass:secret")):
        options = f"{lock} -addext subjectAltName=IP:127.0.0.1 -out {name}.crt -keyout {name}.key"
        command = [need("openssl"), *request.split(), *options.split()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    (folder / "cut.crt").write_bytes((folder / "a.crt").read_bytes()[:200])
    (folder / "utf16.crt").write_bytes((folder / "a.crt").read_text().encode("utf-16"))
    return folder


async def answers_as(url, cert):
    tls = ssl.create_default_context(cafile=cert)
    async with aiohttp.ClientSession() as http, http.get(f"{url}/healthz", ssl=tls) as reply:
        assert reply.status == 200


async def test_https_takes_up_a_renewal_and_outlives_a_bad_one(pems, tmp_path, caplog):
    files = {"tls_cert": tmp_path / "tls.crt", "tls_key": tmp_path / "tls.key"}

    def install(cert, key):
        shutil.copy(pems / cert, files["tls_cert"])
        shutil.copy(pems / key, files["tls_key"])

    install("a.crt", "a.key")
    async with running(Settings(port=0, drain_seconds=1, **files)) as router:
        await answers_as(router.url, pems / "a.crt")
        install("b.crt", "a.key")
        await eventually(lambda: "last good certificate" in caplog.text)
        await answers_as(router.url, pems / "a.crt")
        install("b.crt", "b.key")
        await until_passes(lambda: answers_as(router.url, pems / "b.crt"))


@pytest.mark.parametrize(
    ("cert", "key", "cause"),
    [
        ("a.crt", None, "needs both"),
        ("none.crt", "a.key", "No such file"),
        ("a.key", "a.crt", "holds no certificate"),
        ("utf16.crt", "a.key", "plain text"),
        ("a.crt", "a.crt", "holds no private key"),
        ("a.crt", "b.key", "is not the key of"),
        ("locked.crt", "locked.key", "passphrase"),
        ("cut.crt", "a.key", "cut short"),
    ],
)
def test_a_bad_certificate_or_key_is_named(pems, cert, key, cause):
    with pytest.raises(CannotStart, match=cause):
        load_certificate(pems / cert, key and pems / key)


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbf%b", b"%b"], ids=["BOM", "plain"])
def test_one_file_with_windows_line_ends_may_hold_both(pems, tmp_path, saved):
    both = (pems / "a.crt").read_bytes() + (pems / "a.key").read_bytes()
    file = tmp_path / "both.pem"
    file.write_bytes(saved % both.replace(b"\n", b"\r\n"))
    assert load_certificate(file, file)


@pytest.mark.slow
async def test_status_and_the_charts_check_speak_https(pems):
    files = {"tls_cert": pems / "a.crt", "tls_key": pems / "a.key"}
    async with running(Settings(port=0, drain_seconds=1, **files)) as router:
        assert (await run_command("status", "--url", router.url, "--ca-cert", pems / "a.crt"))[
            0
        ] == 0
        code, output = await run_command("status", "--url", router.url)
        assert (code, "Give --ca-cert" in output) == (1, True)
        code, output = await run_command("status", "--url", router.url.replace("https", "http"))
        assert (code, "use https://" in output) == (1, True)
        for name, expected in (("a.crt", 0), ("b.crt", 1)):
            variables = {"ROUTER_URL": router.url, "ADMIN_KEY": "k"}
            variables["ROUTER_CERTIFICATE"] = (pems / name).read_text()
            script = ROOT / "charts" / "kvrouter" / "files" / "check.py"
            check = await asyncio.create_subprocess_exec(sys.executable, script, env=variables)
            assert await check.wait() == expected


@pytest.mark.slow
async def test_sighup_ends_nothing_and_every_repeated_key_works(start_process):
    router = await start_process("--api-key", "old", "--api-key", "new")
    router.process.send_signal(signal.SIGHUP)
    await eventually(lambda: "SIGHUP" in router.log.read_text())
    statuses = [(await router.get("/v1/models", key=key)).status for key in ("old", "new", "x")]
    assert statuses == [200, 200, 401]
    assert await router.stop() == 0


@pytest.mark.slow
def test_sigterm_has_a_handler_before_the_slow_imports():
    program = (
        "import os, sys\n"
        "from api.__main__ import main\n"
        "def hook(event, args):\n"
        "    if event == 'import' and args[0] == 'typer':\n"
        "        os.kill(os.getpid(), 15)\n"
        "sys.addaudithook(hook)\n"
        "main()\n"
    )
    command = [sys.executable, "-c", program, "serve", "--port", "0"]
    assert subprocess.run(command, cwd=ROOT, timeout=60).returncode == 0


async def test_one_health_route_fails_while_no_worker_can_serve(router):
    async def statuses():
        paths = ("/readyz", "/readyz/workers", "/readyz/workers?model=m", "/readyz/workers?model=n")
        return [(await router.get(path)).status for path in paths]

    assert await statuses() == [200, 503, 503, 503]
    await router.add("a")
    await router.add("b", model="n", role="prefill")
    assert await statuses() == [200, 200, 200, 503]
    await router.ok("PUT", "/v1/workers/a", {"draining": True})
    assert await statuses() == [200, 503, 503, 503]
