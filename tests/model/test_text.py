import pytest

from gpumond.model.printing.text import counted


@pytest.mark.parametrize(
    ("count", "nouns", "said"),
    [
        (0, ["row"], "0 rows"),
        (1, ["row"], "1 row"),
        (1.2, ["step"], "1 step"),
        (12_000, ["row"], "12,000 rows"),
        (1, ["entry", "entries"], "1 entry"),
        (2, ["entry", "entries"], "2 entries"),
    ],
)
def test_a_noun_agrees_with_its_count(count, nouns, said):
    assert counted(count, *nouns) == said
