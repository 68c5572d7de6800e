import time
from datetime import datetime, timezone

import pytest

from gpumond.model.errors import SettingError
from gpumond.report.period import StepRange, parse_period, parse_steps

NOW = datetime(2026, 3, 31, 12, 0)  # a Tuesday


@pytest.fixture(autouse=True)
def _clock_in_utc(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        patch.setattr(time, "time", NOW.replace(tzinfo=timezone.utc).timestamp)
        yield
    time.tzset()


MEANINGS = {
    "03-31 09:30": ["9:30", "09:30", " 9:30:00 ", "9:30 AM", "9:30am", "today 9:30", "9:30Z"],
    "03-31 07:30": ["9:30+02:00", "2026-03-31T09:30+02:00", "2026-03-31T9:30:00.000+02:00"],
    "03-31 00:00": ["today", "12am", "Tuesday", "2026-03-31", "2026/3/31", "1774915200"],
    "03-01 00:00": ["20260301"],
    "03-31 12:00": ["now", "12 PM"],
    "03-31 11:57": ["3m", "3min", "-3m", "3 minutes ago", "last 3 minutes", "180s"],
    "03-31 11:00": ["last hour", "an hour ago", "1H"],
    "03-30 17:00": ["yesterday 5pm", "yesterday at 17:00", "monday 17:00", "2026-3-30 17:00"],
    "03-24 12:00": ["last week", "Last  Week", "a week ago", "past 7 days", "7d"],
    "03-24 00:00": ["last tuesday"],
    "02-28 12:00": ["last month", "1 month ago"],
}


@pytest.mark.parametrize("meant", MEANINGS)
def test_times_as_people_type_them(meant):
    for typed in MEANINGS[meant]:
        since = datetime.fromtimestamp(parse_period(typed, None).since)
        assert since == datetime.fromisoformat(f"2026-{meant}"), typed


def test_a_number_is_a_step_unless_it_is_a_date_or_a_unix_time():
    assert parse_steps("20260301", "1774915200") == StepRange()
    assert parse_steps("2026", "20000000") == (2026, 20_000_000)
    assert parse_steps("step 20260301", "20,260,302") == (20_260_301, 20_260_302)


def test_months_and_years_go_by_the_calendar():
    period = parse_period("last year", "4 months ago")
    assert [str(datetime.fromtimestamp(each).date()) for each in period] == [
        "2025-03-31",
        "2025-11-30",
    ]


@pytest.mark.parametrize("typed", ["3M", "3 M ago", "-3M"])
def test_a_capital_m_is_refused_with_both_of_its_meanings(typed):
    with pytest.raises(SettingError, match="minutes or months"):
        parse_period(typed, None)


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "-9",
        "1,00",
        "step",
        "25:00",
        "13pm",
        "+2h",
        "last",
        "soon 9:30",
        "2026-02-30",
        "99999 years",
    ],
)
def test_what_is_no_time_is_refused(typed):
    with pytest.raises(SettingError, match="is not a time"):
        parse_period(None, typed)
