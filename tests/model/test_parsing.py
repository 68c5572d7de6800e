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


def test_a_unit_may_be_spelt_out_if_the_caller_takes_it():
    typed = ("90 days", "1 Hour", "2 weeks", "5 minutes")
    assert [parse_seconds(each, ("h", "d")) for each in typed] == [90 * 86_400, 3600, None, None]


def test_a_capital_m_is_not_taken_for_minutes():
    typed = ("3M", " 3 M ", "3m", "3MIN", "3MS", "3H")
    assert [parse_seconds(each) for each in typed] == [None, None, 180, 180, 0.003, 10_800]
