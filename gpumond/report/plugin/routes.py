"""Answering the tab's requests. None of them names a file."""

import logging
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tensorboard.backend.http_util import Respond
from werkzeug.wrappers import Request

from gpumond.model.errors import GpumondError
from gpumond.model.printing.text import printable
from gpumond.report.plugin import contents
from gpumond.report.views import page

_PLOTLY_KEPT_S = 3600
_reading = threading.Lock()  # one report at a time, however many browsers ask


def respond(logdirs: Sequence[Path], environ: Any, start_response: Any) -> Iterable[bytes]:
    request = Request(environ)
    name = request.path.rstrip("/").rpartition("/")[2]
    if name == "plotly.js":
        response = Respond(request, page.plotly_script(), "text/javascript", expires=_PLOTLY_KEPT_S)
    elif name.endswith(".js"):
        response = Respond(request, page.asset(name), "text/javascript")
    elif name.endswith(".css"):
        response = Respond(request, page.asset(name), "text/css")
    else:
        answer = _answer(name, [path for path in logdirs if path.is_dir()] or logdirs, request)
        response = Respond(request, answer, "application/json")
    body: Iterable[bytes] = response(environ, start_response)
    return body


def _answer(name: str, logdirs: Sequence[Path], request: Request) -> dict[str, Any]:
    if not logdirs:
        return {"error": "gpumond reads only log directories on this machine's file system."}
    try:
        if name == "choices":
            return {"choices": contents.choices(logdirs)}
        with _reading:
            return contents.report(logdirs, request.args.get("choice", contents.LATEST))
    except GpumondError as error:
        return {"error": printable(str(error))}
    except Exception as error:  # the tab says so, and TensorBoard goes on
        logging.getLogger(__name__).exception("gpumond could not make its report")
        return {
            "error": f"gpumond failed with {type(error).__name__}. TensorBoard's log says more."
        }
