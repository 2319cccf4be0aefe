"""The picker's side of ext_proc and of gRPC health, without an Envoy."""

import json
import socket
import subprocess
import sys

import grpc
import pytest

from router.errors import CannotStart
from tests.support.engines import COMPLETIONS, without_events
from tests.support.events import stored_prompt
from tests.support.ext_proc import EXT_PROC, Exchange, channel, health
from tests.support.router import clean_environment, free_port
from tests.support.tools import ROOT

BODY = {"model": "demo", "prompt": list(range(100))}


async def test_the_pick_is_in_both_places_and_the_body_in_small_pieces(start_picker, start_worker):
    worker = await start_worker()
    router = await start_picker(worker)
    body = json.dumps(BODY | {"user": "x" * 200_000}).encode()
    picked = await router.exchange().request(COMPLETIONS + "?a=b", body)
    assert picked.destination == worker.id
    assert picked.metadata["envoy.lb"]["x-gateway-destination-endpoint"] == worker.id
    assert picked.body == body
    assert max(len(piece.body) for piece in picked.pieces) < 64_000


async def test_trailers_end_a_request_and_a_reply(start_picker, start_worker):
    router = await start_picker(await start_worker())
    exchange = await router.exchange().request(COMPLETIONS, BODY, trailers=True)
    assert json.loads(exchange.body) == BODY
    assert not exchange.pieces[-1].end_of_stream
    await exchange.reply_head()
    await exchange.send(response_trailers={})
    assert (await exchange.call.read()).HasField("response_trailers")
    assert await router.active() == 0
    assert await router.metric("replies_total") == 1


@pytest.mark.parametrize("how", ["cancel", "half-close"])
async def test_an_abort_releases_the_load_however_grpc_reports_it(start_picker, start_worker, how):
    router = await start_picker(await start_worker())
    unfinished = router.exchange()
    await unfinished.send_head(COMPLETIONS)
    picked = await router.exchange().request(COMPLETIONS, BODY)
    replying = await router.exchange().request(COMPLETIONS, BODY)
    await replying.reply_head()
    assert await router.active() == 2
    for exchange in (unfinished, picked, replying):
        exchange.call.cancel() if how == "cancel" else await exchange.call.done_writing()
    await router.until(lambda: router.metric("requests_total", status="499"), 3)
    assert await router.active() == await router.metric("replies_total") == 0


async def test_a_body_that_stops_arriving_gets_408(start_picker):
    router = await start_picker(client_timeout_seconds=0.5)
    exchange = router.exchange()
    await exchange.send_head(COMPLETIONS)
    await exchange.send(request_body={"body": b"{"})
    assert (await exchange.read_pick()).status == 408


async def test_a_subset_may_be_a_list_and_an_empty_one_allows_nothing(start_picker, start_worker):
    workers = [await start_worker(), await start_worker()]
    router = await start_picker(*workers)
    for worker in workers:
        picked = await router.exchange().request(COMPLETIONS, BODY, subset=["nonsense", worker.id])
        assert picked.destination == worker.id
    for empty in ([], ""):
        assert (await router.exchange().request(COMPLETIONS, BODY, subset=empty)).status == 503


async def test_a_worker_with_a_host_name_cannot_be_picked(start_picker, start_worker):
    worker = await start_worker()
    router = await start_picker(worker.url.replace("127.0.0.1", "localhost"))
    refused = await router.exchange().request(COMPLETIONS, BODY)
    assert refused.status == 503
    assert "http://IP:PORT" in refused.error["message"]


async def test_the_rank_that_holds_the_prompt_is_pinned_and_a_refusal_noted(
    start_picker, start_worker
):
    worker = await start_worker(routes=without_events())
    router = await start_picker(worker)
    await router.push(worker.id, stored_prompt(BODY["prompt"]), rank=1)
    picked = await router.exchange().request(COMPLETIONS, BODY, {"x-data-parallel-rank": "0"})
    assert picked.set_headers["x-data-parallel-rank"] == "1"
    await picked.reply({"error": "data_parallel_rank 1 is out of range"}, status=400)
    assert await router.metric("fallbacks_total", kind="rank_refused") == 1


async def test_the_routers_key_is_checked_and_no_key_is_given_out(start_picker, start_worker):
    router = await start_picker(await start_worker(key="w"), api_key="r", worker_key="w")
    assert (await router.exchange().request(COMPLETIONS, BODY)).status == 401
    picked = await router.exchange().request(COMPLETIONS, BODY, {"authorization": "Bearer r"})
    assert "authorization" in picked.removed_headers - picked.set_headers.keys()


async def test_a_key_that_the_engine_shares_stays_in_the_request(start_picker, start_worker):
    router = await start_picker(await start_worker(key="k"), api_key="k", worker_key="k")
    picked = await router.exchange().request(COMPLETIONS, BODY, {"authorization": "Bearer k"})
    assert picked.destination
    assert "authorization" not in picked.removed_headers


async def test_health_is_on_both_ports_and_ext_proc_on_one(start_picker):
    probes = free_port()
    router = await start_picker(picker_health_port=probes)
    for port in (router.picker_port, probes):
        for service in ("", "liveness", "readiness", EXT_PROC):
            assert await health(port, service) == "SERVING"
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        await health(probes, "other")
    async with channel(probes) as open_channel:
        assert await Exchange(open_channel).call.code() == grpc.StatusCode.UNIMPLEMENTED


async def test_ports_that_cannot_work_are_refused(start_router):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        with pytest.raises(CannotStart, match="give another --picker-port"):
            await start_router(picker_port=taken.getsockname()[1])
        with pytest.raises(CannotStart, match="give another --picker-health-port"):
            await start_router(picker_port=0, picker_health_port=taken.getsockname()[1])
    with pytest.raises(CannotStart, match="needs --picker-port"):
        await start_router(picker_health_port=0)


WITHOUT_THE_EXTRA = """
import asyncio, sys
sys.modules.update(dict.fromkeys(["grpc", "google", "cryptography"]))
from api.commands.cli import main
from api.server.settings import Settings
from api.commands.serve import running

async def start():
    async with running(Settings(port=0)):
        print("started")

asyncio.run(start())
main()
"""


def test_without_the_extra_only_the_picker_is_refused():
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, "serve", "--port=0", "--picker-port=0"]
    done = subprocess.run(
        command, cwd=ROOT, env=clean_environment(), capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "started\n"
    assert done.returncode != 0
    assert "pip install 'kvrouter[gateway]'" in done.stderr


@pytest.mark.slow
def test_the_generated_code_matches_the_proto_file(tmp_path):
    outputs = [f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs]
    subprocess.run([*protoc, "api/picker/ext_proc.proto"], cwd=ROOT, check=True)
    for name in ("api/picker/ext_proc_pb2.py", "api/picker/ext_proc_pb2.pyi"):
        assert (ROOT / name).read_text() == (tmp_path / name).read_text(), "Run `make proto`."
