"""Prometheus itself evaluates the chart's rules."""

import pytest
import yaml

from tests.support.cluster import only, render, run

pytestmark = pytest.mark.slow
OWN = 'namespace="llm",job="demo-kvrouter"'
NEIGHBOUR = 'namespace="llm",job="other-kvrouter"'
FIRST_TOKEN = "kvrouter_time_to_first_token_seconds_bucket"
OUTCOMES = "kvrouter_request_outcomes_total"

# A sample a minute. `0+60x40` counts up by 60, forty times.
HEALTHY = {
    ("up", ""): "1x40",
    ("kvrouter_worker_state", 'worker="a",state="ready"'): "1x40",
    ("kvrouter_requests_total", 'route="chat",status="200"'): "0+600x40",
    ("kvrouter_requests_total", 'route="chat",status="502"'): "0+6x40",
    ("kvrouter_requests_total", 'route="events",status="200"'): "0+60000x40",
    ("kvrouter_ready_workers", 'model="m"'): "1x40",
    (OUTCOMES, 'model="m",tenant="t",status="200"'): "0+600x40",
    (OUTCOMES, 'model="m",tenant="t",status="429"'): "0+6x40",
    (OUTCOMES, 'tenant="t",status="404"'): "0+60x40",
    (OUTCOMES, 'status="401"'): "0+60x40",
    ("kvrouter_saturation", 'model="m"'): "0.7x24 3 0.7x15",
    ("kvrouter_cold_wait_seconds", 'model="m"'): "5x40",
    ("kvrouter_memory_used_bytes", ""): "10x40",
    ("kvrouter_memory_budget_bytes", ""): "100x40",
    ("kvrouter_memory_refusals_total", ""): "0x10 9x30",
    ("kvrouter_refused_requests_total", ""): "0x10 9x30",
    (FIRST_TOKEN, 'le="1"'): "0+600x40",
    (FIRST_TOKEN, 'le="30"'): "0+606x40",
    (FIRST_TOKEN, 'le="+Inf"'): "0+606x40",
    ("kvrouter_router_problem", 'code="c"'): "_x28 1 1 stale",
    ("kvrouter_worker_problem", 'worker="a",code="c"'): "_x20 1x10 stale",
    ("kvrouter_checked_replies_total", 'worker="a"'): "0+600x40",
    ("kvrouter_checked_predicted_tokens_total", 'worker="a"'): "0+1000x40",
    ("kvrouter_actual_cached_tokens_total", 'worker="a"'): "0+950x40",
    ("kvrouter_event_lag_seconds", 'worker="a"'): "0.01x40",
    ("kvrouter_shed_blocks_total", ""): "7x40",
}
FAULTS = {
    "KvrouterDown": ("up", "", "0x40"),
    "KvrouterNoReadyWorker": ("kvrouter_worker_state", 'worker="a",state="ready"', "1x5 stale"),
    "KvrouterErrors": ("kvrouter_requests_total", 'route="chat",status="502"', "0+60x40"),
    "KvrouterModelUnserved": ("kvrouter_ready_workers", 'model="m"', "0x40"),
    "KvrouterModelErrors": (OUTCOMES, 'model="m",tenant="t",status="429"', "0+60x40"),
    "KvrouterBadRequests": (OUTCOMES, 'tenant="t",status="404"', "0+900x40"),
    "KvrouterSaturated": ("kvrouter_saturation", 'model="m"', "1.5x40"),
    "KvrouterColdRequestsWait": ("kvrouter_cold_wait_seconds", 'model="m"', "45x40"),
    "KvrouterMemoryBudget": ("kvrouter_memory_used_bytes", "", "90x40"),
    "KvrouterRefusingRequests": ("kvrouter_refused_requests_total", "", "0+1x40"),
    "KvrouterClientsGiveUp": ("kvrouter_abandoned_holds_total", "", "0+1x40"),
    "KvrouterSlowFirstToken": (FIRST_TOKEN, 'le="1"', "0+300x40"),
    "KvrouterProblem": ("kvrouter_router_problem", 'code="c"', "1x40"),
    "KvrouterWorkerProblem": ("kvrouter_worker_problem", 'worker="a",code="c"', "1x40"),
    "KvrouterPredictionsMiss": ("kvrouter_actual_cached_tokens_total", 'worker="a"', "0+100x40"),
    "KvrouterEventsLag": ("kvrouter_event_lag_seconds", 'worker="a"', "9x40"),
    "KvrouterIndexFull": ("kvrouter_shed_blocks_total", "", "0+5x40"),
}


def series(samples, scope):
    return [
        {"series": f"{metric}{{{scope},{labels}}}", "values": values}
        for (metric, labels), values in samples.items()
    ]


def case(own, neighbour, firing):
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing],
    }
    return {
        "name": f"fires {firing}",
        "interval": "1m",
        "input_series": series(own, OWN) + series(neighbour, NEIGHBOUR),
        "promql_expr_test": [check],
    }


def test_each_fault_fires_its_own_alert_and_a_neighbours_fires_none(tmp_path):
    rules = only(render({"monitoring": {"rules": {"enabled": True}}}), "PrometheusRule")["spec"]
    assert {rule["alert"] for rule in rules["groups"][0]["rules"]} == FAULTS.keys()
    cases = []
    for alert, (metric, labels, values) in FAULTS.items():
        faulty = HEALTHY | {(metric, labels): values}
        cases += [case(faulty, HEALTHY, [alert]), case(HEALTHY, faulty, [])]
    refusing = HEALTHY | {("kvrouter_memory_refusals_total", ""): "0+1x40"}
    cases.append(case(refusing, HEALTHY, ["KvrouterMemoryBudget"]))
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(rules))
    (tmp_path / "tests.yaml").write_text(
        yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": cases})
    )
    assert "SUCCESS" in run("promtool", "check", "rules", tmp_path / "rules.yaml")
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "tests.yaml")
