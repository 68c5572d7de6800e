import pytest

from gpumond.report.build import Request, build_report


@pytest.fixture
def logdir(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def report(logdir):
    """Gives the report of some directories, by default of `logdir`."""
    return lambda *directories, **asked: build_report(Request(directories or [logdir], **asked))[0]
