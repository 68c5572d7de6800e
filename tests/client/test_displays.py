"""Results at a prompt and in a notebook."""

import torch

from gpumond.client import Timer, benchmark, profile_modules, profile_ops

MARKUP = "<img src=x>\x1b[2J"


def test_a_summary_is_a_tree_and_names_stay_text():
    with Timer(logdir=None) as timer:
        assert repr(timer.summary()) == "No region has been timed."
        with timer("outer"), timer(MARKUP):
            pass
        summary = timer.summary()
    heading, outer, inner, _ = repr(summary).splitlines()
    assert heading.split() == ["region", "calls", "mean", "total", "share"]
    assert (outer.split()[:2], outer.split()[-1]) == (["outer", "1"], "100%")
    assert inner.startswith("  <img src=x>\\x1b[2J")
    assert "  &lt;img src=x&gt;\\x1b[2J</td>" in summary._repr_html_()


def test_a_long_profile_is_brief_at_a_prompt():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(20)))
    with profile_modules(model) as profile:
        model(torch.ones(4))
    lines = repr(profile).splitlines()
    assert (len(lines), lines[1].split()[0]) == (14, "forward")
    assert "12 of 21" in lines[-1]
    assert profile._repr_html_().count("<tr>") == 22


def test_operators_are_listed_by_self_time():
    with profile_ops() as profile:
        (torch.ones(64, 64) @ torch.ones(64, 64)).sum()
    summary = profile.summary()
    names = [line.split()[0] for line in repr(profile).splitlines()[1:-1]]
    assert names == sorted(summary, key=lambda path: -summary[path].host_ms.self_total)


def test_a_benchmark_is_one_line_and_a_table():
    result = benchmark(sum, ([1],), label=MARKUP, warmup=0, repeats=5, extra={"n": 8}, device="cpu")
    assert repr(result).startswith("<Benchmark <img src=x>\\x1b[2J, n=8: ")
    assert repr(result).endswith("on the host, the median of 5 calls>")
    assert "&lt;img src=x&gt;" in result._repr_html_()
    assert "<th>median</th>" in result._repr_html_()
