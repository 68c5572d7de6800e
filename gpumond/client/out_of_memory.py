"""Leaving a CUDA out-of-memory error in the log before the process can die of it."""

from gpumond.client.aggregate.aggregator import Aggregator
from gpumond.client.process.endings import SeenError
from gpumond.client.record.marks import Start
from gpumond.client.record.recorder import Recorder
from gpumond.client.warnings import Warnings
from gpumond.model.points import OutOfMemory

_FLUSH_S = 1.0
_MAX_MESSAGE_LENGTH = 1000


def is_out_of_memory(error: BaseException) -> bool:
    if type(error).__name__ == "OutOfMemoryError":
        return True
    message = error.args[0] if isinstance(error, RuntimeError) and error.args else None
    return isinstance(message, str) and message.startswith(
        ("CUDA out of memory", "CUDA error: out of memory")
    )


class OutOfMemoryLog:
    """Logs each error once, however many regions it passes through."""

    def __init__(self, recorder: Recorder, aggregator: Aggregator, warnings: Warnings) -> None:
        self._recorder = recorder
        self._aggregator = aggregator
        self._warnings = warnings
        self._last: SeenError | None = None
        self._yet_to_pass: list[Start] = []

    def has_seen(self, error: BaseException) -> bool:
        return self._last is not None and self._last.matches(error)

    def note(self, error: BaseException, start: Start | None) -> None:
        """`start` is of the innermost region that `error` has passed through.

        It goes straight to the writer, since a mark would wait behind the GPU.
        """
        recorder, writer = self._recorder, self._aggregator.points.writer
        if writer is None or not is_out_of_memory(error):
            return
        if self.has_seen(error) and start in self._yet_to_pass:
            return
        is_first, self._last = self._last is None, SeenError(error)
        self._yet_to_pass = list(recorder.open_chain(start and start.parent))
        with self._warnings.isolating("log an out-of-memory error"):
            device = (
                start.stream.device if start and start.stream else recorder.streams.first_device
            )
            nodes = [each.node for each in (start, *self._yet_to_pass) if each is not None]
            failure = OutOfMemory(
                regions=[node.site.path for node in reversed(nodes) if node.label is not None],
                step=recorder.step,
                message=str(error)[:_MAX_MESSAGE_LENGTH],
                allocator=device.read_allocator() if device else None,
            )
            with self._aggregator.lock:
                writer.note(device, failure)
            if is_first:  # a program that survives one may raise many, and must not stall
                writer.flush(_FLUSH_S)
