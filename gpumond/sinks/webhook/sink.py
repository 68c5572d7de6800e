"""The webhook sink. Alerts wait in a bounded queue, and a thread posts them as Slack's JSON."""

import html
import json
import re
import threading
from collections import deque
from collections.abc import Iterable, Sequence

from gpumond.logs.layout import host_name
from gpumond.model.faults import Faults
from gpumond.model.printing.text import printable
from gpumond.model.samples import Incident, Sample
from gpumond.sinks.webhook.endpoint import Endpoint, PostFailure

CAPACITY = 200
_LINES_IN_A_POST = 10
_PAUSE_S = 1.0  # Slack takes one message a second
_RETRY_WAITS_S = (1, 2, 4, 8, 15, 30, 60, 120, 240)
_LONGEST_RETRY_AFTER_S = 3600.0
# Chat programs find @names, #channels, :emoji:, [links](...) and bare domains in plain text too.
_LINK_BREAKS = re.compile(r"(?<=[@#:.\]\\])(?=\S)")
_ZERO_WIDTH_SPACE = "\u200b"


class WebhookSink:
    def __init__(
        self,
        endpoint: Endpoint,
        faults: Faults,
        retry_waits_s: Sequence[float] = _RETRY_WAITS_S,
        pause_s: float = _PAUSE_S,
    ) -> None:
        self._endpoint = endpoint
        self._faults = faults
        self._retry_waits_s = retry_waits_s
        self._pause_s = pause_s
        self._changed = threading.Condition()
        self._lines: deque[str] = deque(maxlen=CAPACITY)
        self._queued = 0  # since the start; those neither posted nor waiting have been lost
        self._accounted_for = 0  # posted, or reported as lost
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gpumond-webhook", daemon=True)
        self._thread.start()

    def write(self, sample: Sample) -> None:
        for incident in sample.incidents:
            if incident.alert:
                self.announce(incident)

    def announce(self, incident: Incident) -> None:
        with self._changed:
            self._lines.append(f"[{host_name()}] {incident.message}")
            self._queued += 1
            self._changed.notify()

    def close(self, timeout_s: float) -> None:
        with self._changed:
            self._closing.set()
            self._changed.notify()
        self._thread.join(timeout_s)
        if unsent := self._queued - self._accounted_for:
            self._faults.say(f"Alerts that did not reach the webhook: {unsent}. The log has them.")

    def _run(self) -> None:
        while batch := self._take():
            lines, taken = batch
            if lost := taken - self._accounted_for - len(lines):
                lines.insert(0, f"[{host_name()}] Earlier alerts that were not delivered: {lost}.")
            failure = self._deliver(slack_json(lines))
            if failure is None:
                self._accounted_for = taken
                self._closing.wait(self._pause_s)
            elif self._closing.wait(_wait_s(failure, self._pause_s)):
                return

    def _take(self) -> tuple[list[str], int] | None:
        """The next lines, and how many have left the queue with them. None at the end."""
        with self._changed:
            self._changed.wait_for(lambda: self._lines or self._closing.is_set())
            lines = [self._lines.popleft() for _ in range(min(len(self._lines), _LINES_IN_A_POST))]
            return (lines, self._queued - len(self._lines)) if lines else None

    def _deliver(self, body: bytes) -> PostFailure | None:
        """The last failure, if it had to give up."""
        waits_s = list(self._retry_waits_s)
        while failure := self._endpoint.post(body):
            self._faults.begin("webhook", f"Cannot post to the webhook: {failure.cause}.")
            if not (failure.retryable and waits_s):
                return failure
            if self._closing.wait(_wait_s(failure, waits_s.pop(0))):
                return failure
        self._faults.clear("webhook", "The webhook works again.")
        return None


def _wait_s(failure: PostFailure, least_s: float) -> float:
    return max(min(failure.retry_after_s, _LONGEST_RETRY_AFTER_S), least_s)


def slack_json(lines: Iterable[str]) -> bytes:
    return json.dumps({"text": "\n".join(map(_escaped, lines)), "mrkdwn": False}).encode()


def _escaped(line: str) -> str:
    """Text that looks the same, but that cannot become a mention or a link."""
    return html.escape(_LINK_BREAKS.sub(_ZERO_WIDTH_SPACE, printable(line)), quote=False)
