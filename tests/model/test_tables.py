from gpumond.model.printing.tables import Cell, table_lines
from tests.support.daemons import run_python


def test_columns_line_up_by_their_width_on_the_screen():
    assert table_lines([["name", "ms"], ["  前向", "1.25"]]) == ["name      ms", "  前向  1.25"]


def test_text_is_never_markup_and_only_a_style_makes_escape_codes():
    row = ["[red]\x1b[2J", Cell("down", "red")]
    assert table_lines([row]) == ["[red]\\x1b[2J  \x1b[31mdown\x1b[0m"]


def test_in_a_narrow_terminal_names_wrap_and_figures_stay_whole():
    rows = [["Slurm job 77", "900/1000"], ["a", "1"]]
    assert table_lines(rows, width=16) == ["Slurm   900/1000", "job 77", "a              1"]
    assert table_lines(rows, width=3) == ["900/1000", "       1"]


def test_importing_it_loads_neither_rich_nor_click():
    loaded = run_python(
        "import sys, gpumond.model.printing.tables; print(*sys.modules)"
    ).stdout.split()
    assert "gpumond.model.printing.tables" in loaded
    assert not {"rich", "click"} & {*loaded}
