"""When stack samples are taken and what they stand for, on a clock that only the test moves."""

import itertools
from collections import Counter

import pytest

from gpumond.client.probes.sampling import ticks
from gpumond.client.probes.sampling.late_samples import LateSamples
from gpumond.model.probes import Stack


class Machine:
    """In place of the time module, and of the event that the sampler sleeps on."""

    def __init__(self):
        self.now = self.cpu_s = 0.0

    def perf_counter(self):
        return self.now

    def thread_time(self):
        return self.cpu_s

    def wait(self, seconds):
        self.now += seconds

    def is_set(self):
        return False


@pytest.fixture
def rate(monkeypatch):
    def rate(since_s, until_s, *, cpu_s, holds_up_the_loop=True):
        """Samples a second. Each takes `cpu_s`, all of it after it has been charged for."""
        monkeypatch.setattr(ticks, "time", machine := Machine())
        schedule, count = ticks.Ticks(machine), 0
        while machine.now < until_s:
            schedule.wait(is_in_steps=True)
            schedule.charge(holds_up_the_loop=holds_up_the_loop)
            machine.cpu_s += cpu_s
            count += machine.now >= since_s
        return count / (until_s - since_s)

    return rate


@pytest.mark.parametrize("cpu_s", [0.0001, 0.0005, 0.003])
def test_after_its_first_seconds_a_loop_pays_under_half_a_percent(rate, cpu_s):
    assert 0.002 < rate(30, 90, cpu_s=cpu_s) * (cpu_s + ticks._HANDOVER_S) < 0.005


def test_a_run_of_ten_seconds_gets_hundreds_of_samples_whatever_they_cost(rate):
    assert rate(0, 10, cpu_s=0.003) == pytest.approx(50, rel=0.1)


def test_samples_come_faster_where_the_gpus_queue_hides_them(rate):
    assert rate(30, 90, cpu_s=0.003, holds_up_the_loop=False) > 15


@pytest.mark.parametrize(("held_s", "free_s"), [(0.028, 0.008), (0.1, 0.005), (0.006, 0.03)])
def test_a_call_that_keeps_the_gil_gets_its_true_share(monkeypatch, held_s, free_s):
    class Looping(Machine):
        def wait(self, seconds):
            self.now += seconds
            if (left_s := held_s - self.now % (held_s + free_s)) > 0:
                self.now += left_s - 1e-9

    monkeypatch.setattr(ticks, "time", machine := Looping())
    monkeypatch.setattr(ticks, "_AT_FULL_RATE_S", 400)
    schedule, free_weight_s = ticks.Ticks(machine), 0.0
    while machine.now < 400:
        weight_s = schedule.wait(is_in_steps=True)
        free_weight_s += weight_s * (machine.now % (held_s + free_s) > held_s)
    assert free_weight_s / machine.now == pytest.approx(free_s / (held_s + free_s), rel=0.15)


DUMPS = Stack("step", "", "other", True, innermost="json.encoder.iterencode", call="_iterencode")
COPY = Stack("step", "", "other", True, call="to")


def placed(late_s, preempted_s, stacks):
    late = LateSamples(itertools.count(step=preempted_s).__next__)
    return Counter(late.placed(stack, late_s) for stack in stacks)


@pytest.mark.parametrize(
    "later",
    [
        COPY,
        COPY._replace(call="autocast"),
        COPY._replace(innermost="torch.amp.autocast_mode.__enter__", call="is_autocast_enabled"),
        COPY._replace(activity="forward", innermost="torch.fx.graph_module.forward", call="linear"),
        *(
            COPY._replace(activity="forward", call=call)
            for call in ("linear", "einsum", "view", "")
        ),
    ],
)
def test_a_late_sample_that_lands_in_the_next_torch_call_counts_for_the_gils_holder(later):
    pytest.importorskip("torch")
    assert placed(0.004, 0.0001, [DUMPS, later] * 100) == {DUMPS: 198, later: 2}


@pytest.mark.parametrize("call", ["tolist", "sorted"])
def test_a_second_holder_in_the_model_keeps_its_samples(call):
    second = COPY._replace(activity="forward", call=call)
    assert placed(0.004, 0.0001, [DUMPS, second] * 100) == {DUMPS: 100, second: 100}


@pytest.mark.parametrize(("late_s", "preempted_s"), [(0.0004, 0), (0.004, 0.004)])
def test_one_that_is_on_time_or_waited_for_a_core_stays(late_s, preempted_s):
    assert placed(late_s, preempted_s, [COPY, DUMPS] * 100) == {DUMPS: 100, COPY: 100}


def test_a_call_that_is_seldom_seen_is_not_blamed_for_another_threads_hold():
    assert placed(0.004, 0, ([DUMPS] + [COPY] * 9) * 20) == {DUMPS: 20, COPY: 180}
