import pytest

from gpumond.sources import schedule
from gpumond.sources.schedule import Backoff, RateLimiter, Schedule


def test_a_year_of_ticks_does_not_drift():
    ticks = 365 * 86_400 * 10
    assert Schedule(100.0, 0.1).due(ticks) == pytest.approx(100 + 365 * 86_400, abs=1e-6)


@pytest.mark.parametrize("interval_s", [0.1, 0.5, 0.7, 5, 3600])
def test_polls_are_at_most_half_a_second_apart_and_meet_each_tick(interval_s):
    plan, polls = Schedule(100.0, interval_s), [100.0]
    while polls[-1] < plan.due(1) - 1e-6:
        polls.append(plan.next_poll(polls[-1] + 1e-4))
        assert polls[-1] - polls[-2] <= 0.5 + 1e-9
    assert polls[-1] == pytest.approx(plan.due(1))


@pytest.mark.parametrize("interval_s", [0.5, 1, 5, 3600])
def test_silence_is_noticed_within_three_intervals(interval_s):
    assert interval_s + Schedule(0, interval_s).grace_s <= 3 * interval_s


def test_the_first_interval_is_short(monkeypatch):
    monkeypatch.setattr(schedule, "now", lambda: 100.0)
    plan = Schedule.starting_now(3600)
    assert (plan.first_tick(), plan.due(1)) == ((0, 100.5), 3700.5)
    monkeypatch.setattr(schedule, "now", lambda: 102.0)  # after a slow start
    assert plan.first_tick() == (0, pytest.approx(102.12))


def test_a_pace_bears_jitter(monkeypatch):
    moments = iter([0, 1, 4, 4.99, 6, 10.01])
    monkeypatch.setattr(schedule, "now", lambda: next(moments))
    pace = RateLimiter(5)
    assert [pace.is_due() for _ in range(6)] == [True, False, False, True, False, True]


def test_waits_double_up_to_a_limit():
    backoff = Backoff(1, 5)
    assert [backoff.next_wait_s() for _ in range(5)] == [1, 2, 4, 5, 5]
