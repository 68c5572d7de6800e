"""Leaving a CUDA out-of-memory error in the log before the process can die of it."""

from gpumond.client.memory import read_allocator
from gpumond.client.recorder import Recorder
from gpumond.client.spans import Span, open_chain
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

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        # Holding the error would hold its frames' tensors, and marking it would change it.
        self._error_id: int | None = None
        self._yet_to_pass: list[Span] = []

    def has_seen(self, error: BaseException) -> bool:
        return id(error) == self._error_id

    def note(self, error: BaseException, span: Span | None) -> None:
        """`span` is the innermost one that `error` has passed through."""
        recorder = self._recorder
        journal = recorder.ledger.series.journal
        if journal is None or not is_out_of_memory(error):
            return
        if self.has_seen(error) and span in self._yet_to_pass:
            return
        is_first, self._error_id = self._error_id is None, id(error)
        self._yet_to_pass = list(open_chain(span.parent if span else None))
        with recorder.notices.isolating("log an out-of-memory error"):
            gpu = (span and span.gpu) or next(iter(recorder.gpus.used.values()), None)
            spans = [span, *self._yet_to_pass] if span else []
            failure = OutOfMemory(
                regions=[s.node.site.path for s in reversed(spans) if s.node.label is not None],
                step=recorder.step,
                message=str(error)[:_MAX_MESSAGE_LENGTH],
                allocator=read_allocator(gpu) if gpu else None,
            )
            with recorder.ledger.lock:
                journal.note(gpu, failure)
            if is_first:  # a program that survives one may raise many, and must not stall
                journal.spool.flush(_FLUSH_S)
