"""What `report --json` has printed of the stored logs. It may gain keys, and lose none.

The saved reports stay as they are. What was wrong in them is listed here, with the right value.
"""

import json
from pathlib import Path

import pytest

from tests.support.daemons import run
from tests.support.documents import leaves

HERE = Path(__file__).parent
SENTENCES = {"verdict", "title", "evidence", "advice", "text", "message", "rule"}
SENTENCES |= {"not_measured", "skipped"}

# Xid 31 is an application's error, and was taken for a fault of the card.
CORRECTED = {
    "format_1_failed": {("findings", 0, "kind"): "crash", ("findings", 0, "rank"): 1},
}
WITHDRAWN = {"usage": ("findings", 0)}


def figures(text):
    return {
        path: "a sentence" if SENTENCES & set(path) else value
        for path, value in leaves(json.loads(text))
        if not SENTENCES & set(path[:-1]) or path[-1] == 0
    }


@pytest.mark.parametrize(
    ("saved", "arguments"),
    [
        ("format_1", ["format_1"]),
        ("format_1_failed", ["format_1_failed"]),
        ("usage", ["format_1_failed", "--by", "user"]),
        ("format_1_hung", ["format_1_hung"]),
        ("format_1_crashed", ["format_1_crashed"]),
        ("format_1_mig", ["format_1_mig"]),
        ("format_1_slow", ["format_1_slow"]),
    ],
)
def test_stored_logs_give_the_figures_that_they_gave(saved, arguments):
    then = figures((HERE / f"reports/{saved}.json").read_text())
    now = figures(run("report", *arguments, "--json", cwd=HERE).stdout)
    if withdrawn := WITHDRAWN.get(saved):
        then = {path: value for path, value in then.items() if path[:2] != withdrawn}
        assert not any(path[:2] == withdrawn for path in now)
    for path, value in (then | CORRECTED.get(saved, {})).items():
        assert now[path] == (pytest.approx(value, rel=1e-9) if type(value) is float else value), (
            path
        )


def test_a_saved_report_serves_as_a_baseline():
    done = run("compare", "reports/format_1_failed.json", "format_1_failed", "--json", cwd=HERE)
    comparison = json.loads(done.stdout)
    assert (comparison["measure"], comparison["slowdown_percent"]) == ("samples", pytest.approx(0))
    assert comparison["noise_percent"] > 0
