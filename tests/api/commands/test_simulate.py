import gzip
import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import msgspec
import pytest
import typer
from typer.testing import CliRunner

from api.commands.charts import bar_chart, line_chart
from api.commands.simulate.command import simulate
from tests.router.simulation.traces import agents, chats

LINES = [msgspec.json.encode(request).decode() for request in chats(60)]
TEXT = "\n".join(LINES) + "\n"
QUICK = ("--workers", "2", "--rate", "20", "--policy", "balanced")


def run(*arguments):
    app = typer.Typer()
    app.command()(simulate)
    return CliRunner().invoke(app, list(map(str, arguments)))


def python(code, *arguments, **env):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, check=True).stdout


@pytest.fixture
def trace(tmp_path):
    path = tmp_path / "trace.jsonl"
    path.write_text(TEXT)
    return path


def test_json_has_the_chosen_policies_and_progress_stays_out_of_it(trace):
    result = run(trace, "--rate", "10", "--policy", "sglang, balanced", "--json")
    figures = json.loads(result.stdout)
    assert list(figures) == ["pooled_hit_rate", "policies"]
    assert list(figures["policies"]) == ["sglang", "balanced"]
    ours = figures["policies"]["balanced"]
    assert " ".join(ours) == (
        "hit_rate ttft_mean_s ttft_p50_s ttft_p99_s tpot_mean_s rejected abandoned "
        "turns_a_second ttft_max_s slowdown"
    )
    assert 0 < ours["hit_rate"] <= figures["pooled_hit_rate"] < 1
    assert "Simulating balanced" in result.stderr


def test_the_table_has_every_policy_and_says_that_it_is_simulated(trace):
    table = run(trace).stdout
    assert table.startswith("Simulated: 60 requests")
    assert " ".join(re.findall(r"^ (\S+) +[\d.]+%", table, re.MULTILINE)) == (
        "balanced overlap round-robin least-loaded "
        "sglang llm-d llm-d-sticky dynamo dynamo-tuned lmetric"
    )


def test_a_smaller_cache_hits_less(trace):
    large, small = (
        json.loads(run(trace, *QUICK, "--json", "--cache-tokens", size).stdout)["pooled_hit_rate"]
        for size in (430_000, 10_000)
    )
    assert small < large


@pytest.mark.slow
def test_separate_processes_give_the_same_figures(trace):
    code = "import typer; from api.commands.simulate.command import simulate; typer.run(simulate)"
    first, second = (
        python(code, trace, "--rate", "100", "--json", PYTHONHASHSEED=seed) for seed in "12"
    )
    assert first == second
    assert len(json.loads(first)["policies"]) == 10


def test_the_command_loads_the_simulator_only_when_it_runs():
    loaded = (
        python("import sys, api.commands.simulate.command; print(*sys.modules)").decode().split()
    )
    assert "api.commands.simulate.command" in loaded
    assert not [name for name in loaded if name.startswith(("router", "indexer"))]


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TEXT.encode()),
        TEXT.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        "\n".join(reversed(LINES)).encode(),
        TEXT.replace("}", ', "note": "unknown fields are ignored"}').encode(),
    ],
    ids=["gzip", "crlf, blank lines and bom", "utf-16", "out of order", "other fields"],
)
def test_other_spellings_of_a_trace_give_the_same_figures(trace, content):
    expected = json.loads(run(trace, *QUICK, "--json").stdout)
    trace.write_bytes(content)
    assert json.loads(run(trace, *QUICK, "--json").stdout) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINES[0]}\n\n{{broken\n".encode(), "line 3"),
        (b'{"timestamp": 0, "input_length": 5, "hash_ids": []}', "field `output_length`"),
        (b'{"timestamp": 0, "input_length": -5, "output_length": 1, "hash_ids": []}', "line 1"),
        (b'{"timestamp": 0, "input_length": 32, "output_length": 1, "hash_ids": [1, 2]}', "512"),
        (b"\n\n", "holds no requests"),
        (gzip.compress(TEXT.encode())[:200], "Cannot read"),
        (bytes(range(128, 256)), "line 1"),
    ],
    ids=["json", "field", "negative", "block size", "empty", "cut gzip", "binary"],
)
def test_a_bad_trace_is_refused_with_its_cause(trace, content, message):
    trace.write_bytes(content)
    result = run(trace)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--policy", "fastest"], "'fastest' is no policy. Use balanced"),
        (["--policy", ","], "is no policy"),
        (["--rate", "0"], "--rate"),
        (["--rate", "nan"], "--rate"),
        (["--users", "0"], "--users takes numbers"),
        (["--users", "many"], "--users takes numbers"),
        (["--users", "4", "--rate", "2"], "not both"),
        (["--users", "4"], "has a session_id"),
        (["--seconds", "60"], "--seconds needs --users"),
        (["--cpu-tokens", "100"], "at least 512"),
        (["--peers"], "--peers needs --cpu-tokens"),
        (["--replace-every", "nan"], "--replace-every"),
        (["--give-up", "nan"], "--give-up"),
        (["--replace-every", "0"], "--replace-every"),
        (["--workers", "0"], "--workers"),
        (["--hardware", "1b"], "--hardware"),
        (["--report", "missing/report.html"], "there is no folder missing"),
        (["--report", "."], "it is a folder"),
        (["--report", "trace.jsonl"], "it is the trace"),
    ],
)
def test_a_bad_option_is_refused_before_the_run(trace, monkeypatch, arguments, message):
    monkeypatch.chdir(trace.parent)
    result = run(trace, *arguments)
    assert result.exit_code == 2
    assert message in re.sub(r"\x1b\[[\d;]*m", "", result.stderr)
    assert "Simulating" not in result.stderr
    assert trace.read_text() == TEXT


def test_a_missing_trace_is_named(tmp_path):
    result = run(tmp_path / "absent.jsonl")
    assert result.exit_code == 2
    assert "absent.jsonl: No such file" in result.stderr


@pytest.mark.parametrize("lines", [LINES, LINES[:1]], ids=["many requests", "one request"])
def test_the_report_stands_alone_and_keeps_a_file_name_as_text(tmp_path, lines):
    trace, report = tmp_path / "<script>.jsonl", tmp_path / "report.html"
    trace.write_text("\n".join(lines))
    figures = json.loads(run(trace, *QUICK, "--json", "--report", report).stdout)
    page = report.read_text()
    assert f"{figures['policies']['balanced']['ttft_mean_s']:.3f} s" in page
    assert "&lt;script&gt;.jsonl" in page
    assert not re.search(r"<script|<link|src=|href=|url\(", page)
    charts = re.findall(r"<svg.*?</svg>", page)
    assert len([ElementTree.fromstring(chart) for chart in charts]) == 6


def bar_lengths(chart):
    return [float(bar.get("width")) for bar in ElementTree.fromstring(chart).findall("{*}rect")[1:]]


def test_bars_are_in_proportion_unless_an_outlier_is_clipped():
    values = {"<a>": 1, "b": 2, "c": 2, "d": 100}
    lengths = bar_lengths(bar_chart("Title", values))
    assert [length / lengths[-1] for length in lengths] == pytest.approx(
        [0.01, 0.02, 0.02, 1], 0.02
    )
    clipped = bar_chart("Title", values, clip_outliers=True)
    assert bar_lengths(clipped)[1] > 0.5 * bar_lengths(clipped)[3]
    assert ">100<" in clipped
    assert bar_lengths(bar_chart("Title", {"a": 0})) == [0]


def test_a_log_scale_spaces_equal_ratios_equally():
    chart = line_chart("Title", {"a": [(0, 0.1), (1, 1), (2, 10)]}, "x", log_y=True)
    points = ElementTree.fromstring(chart).find("{*}polyline").get("points").split()
    low, middle, high = (float(point.split(",")[1]) for point in points)
    assert low - middle == pytest.approx(middle - high)
    assert low > high


@pytest.fixture
def sessions(tmp_path):
    path = tmp_path / "sessions.jsonl"
    lines = msgspec.json.Encoder().encode_lines(agents(12, 5))
    path.write_bytes(lines.replace(b'"timestamp":null,', b""))
    return path


def test_each_count_of_users_is_a_run_of_its_own(sessions, tmp_path):
    options = ("--seconds", "60", "--policy", "balanced", "--json")
    report = tmp_path / "report.html"
    few, many = json.loads(run(sessions, "--users", "2, 8", *options, "--report", report).stdout)[
        "runs"
    ]
    assert (few["users"], many["users"]) == (2, 8)
    rates = [figures["policies"]["balanced"]["turns_a_second"] for figures in (few, many)]
    assert 0 < 2 * rates[0] < rates[1]
    assert json.loads(run(sessions, "--users", "8", *options).stdout) == many
    assert "Turns a second" in report.read_text()


def test_sessions_without_times_ask_for_users(sessions):
    result = run(sessions)
    assert (result.exit_code, "--users N" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ({"input_length": 90}, "20 of 20 prompts are shorter than the simulator's blocks"),
        ({"input_length": 900, "output_length": 0}, "20 of 20 requests have no output"),
        ({"input_length": 900, "estimated": True}, "20 of 20 prompts are estimates"),
    ],
)
def test_a_trace_that_would_mislead_gets_a_warning(trace, line, warning):
    assert "Warning" not in run(trace, *QUICK).stderr
    line = json.dumps({"timestamp": 0, "output_length": 1, "hash_ids": [1]} | line)
    trace.write_text(f"{line}\n" * 20)
    assert warning in run(trace, *QUICK).stderr
