import json

import pytest

from gpumond.logs.entries import Entry, Record
from gpumond.logs.records.job_records import decode, encode
from gpumond.model.points import (
    Allocator,
    Ending,
    Launch,
    OutOfMemory,
    Pauses,
    Point,
    Steps,
    Throughput,
)
from gpumond.model.region_stats import Measure, RegionStats, Site

ALLOCATOR = Allocator(1.5, 2, 3, 4, 5)
STATS = RegionStats(
    calls=3,
    raised=1,
    host_inner_ms=0.25,
    host_ms=Measure(2, 3, 4.5, 2.5, {310: 1, 350: 2}),
    lag_ms=Measure(buckets={0: 7}),
    rss_delta_mib=Measure(1, 3, -6, -2),
)
POINT = Point(
    began=998.5,
    ended=999.75,
    regions={Site("eval/x", "region", "eval/step", "eval/step", "eval", "save"): STATS},
    steps=Steps(8, 15, 8, 998.5, 999.5, 11, 250.5),
    throughput={"": Throughput(1.25, {"tokens": 123_456_789})},
    allocator=ALLOCATOR,
    rss_mib=512.25,
    at_step_end=True,
    pauses=Pauses(2, 1.5, 1),
    read_after_step=0,
    shared_mib=100,
)


def decoded(kind, data):
    return list(decode(Entry(0, 1000.0, notes=[Record(kind, data)])))


@pytest.mark.parametrize(
    "value",
    [
        POINT,
        Point(999, 999, {}),
        Launch("20260101-000000-train-7", 1, 900.5, "train", worker=2),
        OutOfMemory(["step", "forward"], 7, "CUDA out of memory.", ALLOCATOR),
        OutOfMemory([], None, "", None),
        Ending("ValueError"),
    ],
)
def test_values_come_back_past_fields_of_later_versions(value):
    record = encode(value, 1000.0)
    data = json.loads(json.dumps(record.data, allow_nan=False))
    assert decoded(record.kind, {**data, "later": 1}) == [value]


@pytest.mark.parametrize("data", [{}, {"span": 1}, {"span": [0, 0], "regions": [[1]]}])
def test_a_malformed_point_is_a_value_error(data):
    with pytest.raises(ValueError, match=r"malformed|unpack"):
        decoded("point", data)


def test_a_site_of_the_first_release_gets_the_role_of_its_label():
    data = json.loads(json.dumps(encode(POINT, 1000.0).data))
    data["regions"][0][0] = ["backward/grad%2Fsync", "region", "backward", "step", None]
    (point,) = decoded("point", data)
    assert [site.role for site in point.regions] == ["collective"]
