"""Whether the GPU has work left, asked from a thread of our own."""

import ctypes

from gpumond.client.cuda.streams import Stream, Streams

_MOST_STREAMS = 8


class QueueProbe:
    """Use it from one thread only."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        self._is_relaxed: bool | None = None

    def is_empty(self) -> bool | None:
        """Of all the streams that have been timed. None where asking could harm a graph capture."""
        streams = list(self._streams.found.values())[:_MOST_STREAMS]
        if not streams:
            return None
        if self._is_relaxed is None:
            self._is_relaxed = streams[0].device.api.driver.relax_this_thread()
        if not self._is_relaxed or any(map(_may_be_captured, streams)):
            return None
        return all(map(_is_done, streams))


def _may_be_captured(stream: Stream) -> bool:
    handle = ctypes.c_void_p(stream.torch_stream.cuda_stream)  # the default stream never is
    return bool(handle) and stream.device.api.driver.is_capturing(handle) is not False


def _is_done(stream: Stream) -> bool:
    with stream.device.api.torch_cuda.device(stream.device.index):  # or a context opens on GPU 0
        return bool(stream.torch_stream.query())
