"""Taking hooks out while steps are skipped: in a fast loop, one that does nothing costs 0.5%.

The hook on modules stays. Changing their class costs more than it saves.
"""

from typing import Any


class LiftedHooks:
    def __init__(self) -> None:
        self.is_allowed = True  # compiled code depends on which functions are in place
        self._hooks: dict[str, tuple[Any, str, Any]] = {}  # by section
        self._lifted: list[tuple[Any, str, Any]] = []

    def add(self, section: str, owner: Any, name: str) -> None:
        self._hooks[section] = owner, name, getattr(owner, name)

    def lift(self, *sections: str) -> None:
        """One that someone else has wrapped in turn stays."""
        for section in self._hooks.keys() & sections if self.is_allowed else ():
            owner, name, hook = self._hooks[section]
            if vars(owner)[name] is hook:
                setattr(owner, name, hook.__wrapped__)
                self._lifted.append(self._hooks[section])

    def is_lifted(self, section: str) -> bool:
        return self._hooks.get(section) in self._lifted

    def put_back(self) -> None:
        """Where another's stand-in has come meanwhile, it waits until that has gone."""
        waiting, self._lifted = self._lifted, []
        for owner, name, hook in waiting:
            if vars(owner)[name] is hook.__wrapped__:
                setattr(owner, name, hook)
            elif vars(owner)[name] is not hook:
                self._lifted.append((owner, name, hook))
