"""Reporting a lasting fault once when it begins, and once when it clears."""

from collections.abc import Callable

Say = Callable[[str], None]


class Faults:
    """The active faults, each under a key of the caller's choice."""

    def __init__(self, say: Say) -> None:
        self.say = say
        self._standing: dict[object, str] = {}

    def begin(self, key: object, message: str) -> None:
        if key not in self._standing:
            self._standing[key] = message
            self.say(message)

    def clear(self, key: object, message: str) -> None:
        if self._standing.pop(key, None) is not None:
            self.say(message)

    def get(self, key: object) -> str | None:
        return self._standing.get(key)

    def standing(self) -> list[str]:
        return list(self._standing.values())
