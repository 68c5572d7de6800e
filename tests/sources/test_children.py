import pytest

from gpumond.model.errors import DriverError
from gpumond.sources.children import MAX_CHILDREN, Children


def test_children_that_will_not_go_are_capped_and_none_starts_after_the_end():
    children = Children()
    started = [children.spawn(["/bin/sleep", "600"]) for _ in range(MAX_CHILDREN)]
    with pytest.raises(DriverError, match="stuck in the driver"):
        children.spawn(["/bin/true"])
    children.close(60)
    assert [child.poll() for child in started] == [-9] * MAX_CHILDREN
    with pytest.raises(DriverError, match="stopping"):
        children.spawn(["/bin/true"])
