"""Taking loops for one where only a number tells them apart, as in `epoch1/step`."""

import re
from dataclasses import dataclass, field

from gpumond.model.region_stats import STEP_LABEL, Site


@dataclass
class NumberedLoops:
    has_several: bool = False
    _first: dict[str, str] = field(default_factory=dict)  # by what they have in common
    _sites: dict[Site, Site] = field(default_factory=dict)

    def in_first(self, site: Site) -> Site:
        """The same place in the first of the loops that are alike."""
        if (same := self._sites.get(site)) is None:
            own = (site.step or "").removesuffix(STEP_LABEL)
            first = self._first.setdefault(re.sub(r"\d+", "#", own), own)
            self.has_several |= first != own
            path, parent, step = (
                each and f"{each}/".replace(own, first, 1)[:-1]
                for each in (site.path, site.parent, site.step)
            )
            same = self._sites[site] = site._replace(path=path or "", parent=parent, step=step)
        return same
