"""What the profilers share: a session of their own that logs nothing, and its results."""

import contextlib
from collections.abc import Iterator
from typing import IO

from gpumond.client.output import tables
from gpumond.client.record.tree import Node
from gpumond.client.results import Summary
from gpumond.client.session import Session
from gpumond.client.settings import Configuration
from gpumond.client.system import SYSTEM
from gpumond.model.displays import regions_as_html, regions_as_text
from gpumond.model.region_stats import Site


@contextlib.contextmanager
def unlogged_session() -> Iterator[Session]:
    session = Session(SYSTEM, Configuration({"logdir": None, "memory": "off"}))
    with contextlib.closing(session):
        yield session


class Profile:
    """Times of modules or operators, under `forward/NAME` and `backward/NAME`."""

    def __init__(self, session: Session, *, ranked: bool) -> None:
        self._session = session
        self._recorder = session.recorder
        self._ranked = ranked
        self._nodes: dict[tuple[str, str | None], Node] = {}

    def summary(self) -> Summary:
        return self._session.summary()

    def print_report(self, unit: tables.Unit = "auto", file: IO[str] | None = None) -> None:
        tables.print_summary(self.summary(), unit, file, ranked=self._ranked)

    def __repr__(self) -> str:
        return regions_as_text(self.summary(), ranked=self._ranked)

    def _repr_html_(self) -> str:
        return regions_as_html(self.summary(), ranked=self._ranked)

    def _node(self, path: str, parent: str | None) -> Node:
        if (path, parent) not in self._nodes:
            self._nodes[path, parent] = Node(Site(path, parent=parent), path)
        return self._nodes[path, parent]
