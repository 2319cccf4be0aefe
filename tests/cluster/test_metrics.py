"""The rules and the Grafana dashboard, against a running router's metrics page."""

import json
import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.cluster import only, render, run
from tests.support.engines import words

pytestmark = pytest.mark.slow
MONITORING = {"monitoring": {"rules": {"enabled": True}, "dashboard": {"enabled": True}}}
_SELECTOR = re.compile(r"(kvrouter_\w+)(?:\{(.*?)\})?")
_SCRAPE_LABELS = {"namespace", "job", "instance"}


@pytest.fixture(scope="module")
def objects():
    return render(MONITORING)


def dashboard_of(objects):
    (text,) = only(objects, "ConfigMap", "demo-kvrouter-dashboard")["data"].values()
    return json.loads(text)


def panel_queries(objects):
    panels = dashboard_of(objects)["panels"]
    return [target["expr"] for panel in panels for target in panel.get("targets", ())]


def labels_by_metric(page):
    """None for a metric that is declared and has no sample yet."""
    labels = dict.fromkeys(re.findall(r"^# TYPE (\S+) ", page, re.MULTILINE))
    for family in text_string_to_metric_families(page):
        labels |= {sample.name: set(sample.labels) for sample in family.samples}
    return labels


async def test_promtool_accepts_the_page_and_it_has_all_that_is_queried(
    objects, start_router, start_worker
):
    router = await start_router(await start_worker())
    for stream in (False, True):
        assert (await router.chat(words(100), stream=stream)).status == 200
    await router.chat("Hello", model="absent")
    page = (await router.get("/metrics")).body.decode()
    run("promtool", "check", "metrics", stdin=page)

    live = labels_by_metric(page)
    rules = only(objects, "PrometheusRule")["spec"]["groups"][0]["rules"]
    variables = [variable["query"] for variable in dashboard_of(objects)["templating"]["list"]]
    queries = [*panel_queries(objects), *(rule["expr"] for rule in rules), *variables]
    assert {
        name for query in queries for name, _ in _SELECTOR.findall(query)
    } - live.keys() == set()
    for query in queries:
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        known = [live[name] for name, _ in _SELECTOR.findall(query)]
        if None not in known:
            matched = set(re.findall(r'(\w+)(?:=~?|![=~])"', query))
            assert grouped | matched <= _SCRAPE_LABELS.union(*known), query


def test_every_panels_query_is_valid(objects, tmp_path):
    rules = [
        {"record": f"panel_{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(panel_queries(objects))
    ]
    path = tmp_path / "panels.yaml"
    path.write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", path)


def test_each_releases_dashboard_is_its_own_and_opens_on_it(objects):
    own, other = dashboard_of(objects), dashboard_of(render(MONITORING, namespace="other"))
    assert own["uid"] != other["uid"] and own["title"] != other["title"]
    chosen = [variable["current"]["value"] for variable in own["templating"]["list"][1:]]
    assert chosen == ["llm", "demo-kvrouter"]
