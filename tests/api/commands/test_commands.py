import json
import re

import pytest

from api.commands.doctor import examine_all
from api.commands.status import print_status
from router.simulation.traces.reader import read_trace
from tests.support.engines import CHAT, answer, without_events, words
from tests.support.router import free_port, run_command


@pytest.mark.slow
async def test_the_demo_beats_round_robin_and_ends():
    code, output = await run_command(
        "demo", "--requests", 150, "--port", 0, KVROUTER_REDIS_URL="nonsense"
    )
    ours, blind = map(float, re.findall(r"hit rate ([\d.]+)%", output))
    assert (code, "curl " in output) == (0, True)
    assert ours > blind > 0


async def test_a_port_in_use_is_named(router):
    code, output = await run_command("serve", "--port", router.url.rpartition(":")[2])
    assert (code, "already in use" in output, "Traceback" in output) == (2, True, False)


async def test_doctor_passes_a_sound_engine(start_worker):
    code, output = await run_command("doctor", "--worker", (await start_worker()).url)
    assert code == 0, output
    assert re.findall(r"ok +(\w+):", output) == ["probe", "tokens", "events", "hit", "salt"]
    assert "replay_endpoint" not in output


async def test_doctor_checks_a_base_model_by_completions(start_worker, capsys):
    worker = await start_worker(routes={CHAT: answer({"error": "no chat template"}, status=400)})
    assert await examine_all([worker.url], None, None, None, None)
    assert re.findall(r"ok +(\w+):", capsys.readouterr().out) == [
        "probe",
        "tokens",
        "events",
        "hit",
        "salt",
    ]


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"routes": without_events()}, "--kv-events-config"),
        ({"routes": {CHAT: answer({"usage": {}})}}, "--enable-prompt-tokens-details"),
        ({"routes": without_events() | {"/tokenize": answer(status=404)}}, "--tokenizer"),
        ({"key": "k"}, "--worker-key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_doctor_names_the_fix(start_worker, capsys, options, fix):
    assert not await examine_all([(await start_worker(**options)).url], None, None, None, None)
    assert any("FAIL" in line and fix in line for line in capsys.readouterr().out.splitlines())


async def test_doctor_exits_non_zero_on_a_wrong_port():
    code, output = await run_command("doctor", "--worker", f"127.0.0.1:{free_port()}")
    assert (code, "connection refused" in output) == (1, True)


async def test_status_prints_names_as_text_and_problems_with_them(start_router, capsys):
    router = await start_router(
        {"id": "[red]a[/b]", "url": f"127.0.0.1:{free_port()}"}, admin_key="admin"
    )
    assert await print_status(router.url, "admin")
    assert "[red]a[/b]: unreachable" in capsys.readouterr().out
    assert await print_status(router.url, "admin\nretiring\n")
    assert not await print_status(router.url, None)
    assert "--admin-key" in capsys.readouterr().err
    assert not await print_status(f"127.0.0.1:{free_port()}", None)
    assert "No router answers" in capsys.readouterr().err


async def test_json_logs_carry_ids_and_nothing_private(start_process, start_worker):
    worker = await start_worker()
    flags = ["--log-format", "json", "--log-level", "debug", "--api-key", "private-key"]
    router = await start_process("--worker", worker.url, *flags, key="private-key")
    body = {
        "model": "demo",
        "messages": [{"role": "user", "content": "private-words"}],
        "cache_salt": "private-salt",
    }
    await router.post(CHAT, body, {"x-request-id": 'a"b', "traceparent": "00-1-2-01"})
    pages = (await router.get("/metrics")).body + (await router.get("/dashboard/data")).body
    await router.stop()
    entries = [json.loads(line) for line in router.log.read_text().splitlines()]
    (entry,) = [entry for entry in entries if "request_id" in entry]
    assert (entry["request_id"], entry["traceparent"], entry["worker"]) == (
        'a"b',
        "00-1-2-01",
        worker.id,
    )
    assert b"private" not in router.log.read_bytes() + pages


async def test_recorded_traffic_is_a_trace_that_shows_shared_prefixes(
    start_router, start_worker, tmp_path
):
    file = tmp_path / "trace.jsonl"
    router = await start_router(await start_worker(), record=file)
    for text, salt in [(words(1100), None), (words(1600), None), (words(1100), "tenant")]:
        await router.chat(text, max_tokens=5, cache_salt=salt)
    await router.stop()
    short, long, salted = read_trace(file).requests
    assert (short.input_length, short.output_length, len(short.hash_ids)) == (1102, 5, 3)
    assert short.session_id == long.session_id != salted.session_id
    assert short.hash_ids[:2] == long.hash_ids[:2]
    assert short.hash_ids[2] != long.hash_ids[2]
    assert not set(salted.hash_ids) & set(short.hash_ids)
    assert set(re.findall(r"[a-z_]+", re.sub(r'"[0-9a-f]{8}-\d+"', "", file.read_text()))) == {
        "timestamp",
        "input_length",
        "output_length",
        "hash_ids",
        "session_id",
        "delay",
    }


async def test_the_schema_describes_every_route_of_the_contract(router):
    schema = await router.ok("GET", "/openapi.json")
    assert {
        "/v1/route",
        "/v1/overlap",
        "/v1/workers/{id}/events",
        "/v1/reservations/{id}",
        CHAT,
    } <= schema["paths"].keys()
    assert (
        set(re.findall(r"#/components/schemas/([\w-]+)", json.dumps(schema)))
        <= schema["components"]["schemas"].keys()
    )
    example = schema["paths"]["/v1/route"]["post"]["requestBody"]["content"]["application/json"][
        "example"
    ]
    await router.add("a", example["model"])
    answered = await router.ok("POST", "/v1/route", example)
    assert sorted(answered) == sorted(schema["components"]["schemas"]["RouteAnswer"]["required"])
