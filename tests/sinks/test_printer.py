import threading

import pytest

from gpumond.sinks.printer import Printer


@pytest.mark.parametrize(("extra", "said"), [(1, "1 line"), (3, "3 lines")])
def test_a_paused_terminal_gets_the_newest_lines_and_a_count_of_the_rest(extra, said):
    entered, release, written = threading.Event(), threading.Event(), []
    printer = Printer(lambda line: (entered.set(), release.wait(), written.append(line)))
    printer("first")
    entered.wait()
    for number in range(1000 + extra):
        printer(str(number))
    release.set()
    printer.flush(60)
    assert written[:2] == ["first", f"({said} not printed)\n{extra}"]
    assert written[2:] == [str(number) for number in range(extra + 1, 1000 + extra)]
