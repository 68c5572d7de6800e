"""What the profilers share: a recorder of their own that logs nothing, and its results."""

from typing import IO

from gpumond.client import tables
from gpumond.client.results import Summary
from gpumond.client.session import Session
from gpumond.client.settings import Settings
from gpumond.client.tree import Node
from gpumond.model.region_stats import Site


class Profile:
    """Times of modules or operators, under `forward/NAME` and `backward/NAME`."""

    def __init__(self, *, ranked: bool) -> None:
        self._session = Session(lambda: Settings(logdir=None, memory="off"))
        self._recorder = self._session.recorder
        self._ranked = ranked
        self._nodes: dict[tuple[str, str | None], Node] = {}

    def summary(self) -> Summary:
        return self._session.summary()

    def print_report(self, unit: tables.Unit = "auto", file: IO[str] | None = None) -> None:
        tables.print_summary(self.summary(), unit, file, ranked=self._ranked)

    def _node(self, path: str, parent: str | None) -> Node:
        key = path, parent
        return self._nodes.get(key) or self._nodes.setdefault(
            key, Node(Site(path, parent=parent), path)
        )
