import re

from gpumond.model.metrics.catalogue import GPU_METRICS, HOST_METRICS, METRICS, SLOT_METRICS
from gpumond.model.metrics.prometheus import (
    DCGM_SERIES,
    GPU_SERIES,
    JOB_SERIES,
    OTHER_SERIES,
    OWNER_SERIES,
)
from gpumond.sinks.tensorboard_tabs import OVERVIEW
from scripts.metrics_doc import PAGE, with_tables


def test_the_manual_lists_the_catalogue():
    page = PAGE.read_text("utf-8")
    assert page == with_tables(page), "run scripts/metrics_doc.py"
    for metric in (*GPU_METRICS, *SLOT_METRICS, *HOST_METRICS):
        assert f"| `{metric.tag}` |" in page
    for series in (*GPU_SERIES, *OWNER_SERIES, *JOB_SERIES, *OTHER_SERIES, *DCGM_SERIES):
        assert f"| `{series.name}` |" in page


def test_the_overview_charts_only_tags_that_exist():
    tags = {
        tag for charts in OVERVIEW.sections.values() for some in charts.values() for tag in some
    }
    assert {tag for tag in tags if not re.match("(gpu|host)_ms/", tag)} <= METRICS.keys()
