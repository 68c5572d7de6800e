import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumond.model.region_stats import Measure, path_part

times = st.lists(st.floats(1e-3, 1e8), min_size=1, max_size=50)


@settings(deadline=None)
@given(times, times, st.sampled_from([50, 95, 99]))
def test_merged_percentiles_are_within_two_percent(first, second, percent):
    measure, other = Measure(), Measure()
    measure.add_times(first)
    other.add_times(second, weight=3)
    measure.merge(other)
    ordered = sorted(first + 3 * second)
    exact = ordered[math.ceil(len(ordered) * percent / 100) - 1]
    assert measure.percentile(percent) == pytest.approx(exact, rel=0.02)
    assert measure.mean == pytest.approx(sum(ordered) / len(ordered))
    assert (measure.measured, measure.maximum) == (len(first + second), ordered[-1])


def test_what_was_not_measured_is_none():
    assert (Measure().mean, Measure().percentile(50)) == (None, None)


def test_labels_that_differ_keep_different_paths():
    parts = [path_part(label) for label in ("a/b", "a%2Fb", "a%252Fb", "a%/b", "50%")]
    assert len(set(parts)) == 5
    assert "/" not in "".join(parts)


def test_percentiles_run_from_the_shortest_time_to_the_longest_and_no_further():
    measure = Measure()
    measure.add_times([1.0, 10.0, 100.0, 1000.0], weight=3)
    *within, beyond = measure.percentiles(0, 25, 26, 100, 101)
    assert within == pytest.approx([1.0, 1.0, 10.0, 1000.0], rel=0.015)
    assert beyond is None
