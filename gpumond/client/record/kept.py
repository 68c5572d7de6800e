"""Letting torch.compile enter a region that was made outside the compiled code."""

from collections.abc import Mapping
from typing import ClassVar

from gpumond.client.cuda.torch_calls import whole_graph_no_op


class EnterableWhenKept:
    """Of the context managers that exist before it starts, torch.compile enters only torch's own.

    So where it must not break the graph, an instance passes for one of those that does nothing.
    Elsewhere it may not: after a break, the program would be handed that one in its place.
    """

    __slots__ = ()

    changes: ClassVar[Mapping[str, object]] = {}  # to the compiler's settings

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # One that the compiled code makes is an empty shell here, and needs no help.
        return (hasattr(self, "_timer") and whole_graph_no_op()) or type(self)
