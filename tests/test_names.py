"""A class's name is enough to find it."""

import re
from collections import defaultdict

from tests.support.tools import ROOT


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for package in ("api", "indexer", "router"):
        for path in (ROOT / package).rglob("*.py"):
            for name in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.MULTILINE):
                homes[name].append(str(path.relative_to(ROOT)))
    assert homes["Scheduler"] == ["router/scheduling/scheduler.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
