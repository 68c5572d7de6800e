import pytest

from gpumond.model.parsing import parse_seconds


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [(5, 5), ("500ms", 0.5), (" 2 Min ", 120), (".5h", 1800), ("1e1s", 10), ("-1w", -604_800)],
)
def test_a_duration_is_a_number_with_a_unit_or_in_seconds(typed, seconds):
    assert parse_seconds(typed) == seconds


@pytest.mark.parametrize("typed", ["", "h", "2 months", "1h30m", "nan", "1e999", True])
def test_anything_else_is_not_a_duration(typed):
    assert parse_seconds(typed) is None


def test_a_caller_can_refuse_units_that_are_ambiguous_to_it():
    assert [parse_seconds(typed, ("h", "d")) for typed in ("90", "6m", "1h")] == [None, None, 3600]
