"""The tree of regions that nesting has made so far."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from gpumond.client.warnings import Warnings
from gpumond.model.region_stats import DATA_LABEL, STEP_LABEL, Kind, Site, path_part
from gpumond.model.roles import role_of_path

MAX_PATHS = 1000
MAX_DEPTH = 64
MAX_LABEL_LENGTH = 200
OTHER_LABEL = "(other)"


@dataclass(slots=True, eq=False)
class Node:
    """A site, with what the recorder needs to mark its next occurrence quickly."""

    site: Site
    label: str | None  # None for regions that are not logged
    occurrences: Iterator[int] = field(default_factory=itertools.count)
    prefix: str = ""  # of its children's paths
    depth: int = 0
    is_step: bool = False
    children: "dict[Hashable, Node]" = field(default_factory=dict)  # by label, or (kind, label)
    memory_countdown: int = 0  # timed occurrences until memory is next read


class Tree:
    def __init__(self, warnings: Warnings) -> None:
        self.root = Node(Site(""), None)
        self._warnings = warnings
        self._occurrences: dict[str, Iterator[int]] = defaultdict(itertools.count)

    def child(self, outer: Node, label: str, kind: Kind = "region") -> Node:
        key = label if kind == "region" else (kind, label)
        if key in outer.children:
            return outer.children[key]
        if outer.depth >= MAX_DEPTH and kind == "region":
            return outer
        if len(self._occurrences) >= MAX_PATHS and kind != "step" and label != OTHER_LABEL:
            self._warnings.begin(
                "paths",
                f"More than {MAX_PATHS} different regions: {label[:40]!r} and all later ones are "
                f"counted as {OTHER_LABEL!r}. Keep numbers out of labels.",
            )
            return self.child(outer, OTHER_LABEL, kind)
        return outer.children.setdefault(key, self._new_node(outer, label, kind))

    def _new_node(self, outer: Node, label: str, kind: Kind) -> Node:
        # A step is no prefix, except where the region would take the step's own PATH.
        clashes = outer.is_step and label == STEP_LABEL
        prefix = f"{outer.site.path}/" if clashes else outer.prefix
        path = prefix + path_part(label[:MAX_LABEL_LENGTH])
        site = Site(
            path,
            kind="data" if (kind, label) == ("region", DATA_LABEL) else kind,
            parent=outer.site.path or None,
            step={"step": path, "phase": None}.get(kind, outer.site.step),
            phase=path if kind == "phase" else outer.site.phase,
            role=role_of_path(path),
        )
        prefix = prefix if kind == "step" else f"{path}/"
        return Node(site, label, self._occurrences[path], prefix, outer.depth + 1, kind == "step")
