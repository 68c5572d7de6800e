"""The plugin that TensorBoard loads.

Every TensorBoard in the environment imports this file, unguarded, as it starts. So it imports
next to nothing, and the report only when the tab is opened.
"""

import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tensorboard.plugins import base_plugin

from gpumond.logs.layout import is_event_file

_ROUTES = ("/tab.js", "/charts.js", "/plotly.js", "/report.css", "/choices", "/report")
_SEARCH_WAIT_S = 0.2


class GpumondPlugin(base_plugin.TBPlugin):  # type: ignore[misc]
    """It reads the files itself, since neither of TensorBoard's loaders keeps our records."""

    plugin_name = "gpumond"

    def __init__(self, context: Any) -> None:
        self._logdirs = _logdirs(context.logdir, getattr(context.flags, "logdir_spec", ""))
        self._has_logs = False
        self._search: threading.Thread | None = None

    def frontend_metadata(self) -> Any:
        # The tab refreshes itself.
        return base_plugin.FrontendMetadata(es_module_path="/tab.js", disable_reload=True)

    def data_plugin_names(self) -> tuple[str, ...]:
        return ()

    def is_active(self) -> bool:
        """All tabs wait for this answer, so a long search gives its own when next asked."""
        search = self._search
        if not self._has_logs and not (search and search.is_alive()):
            search = self._search = threading.Thread(target=self._look_for_logs, daemon=True)
            search.start()
            search.join(_SEARCH_WAIT_S)
        return self._has_logs

    def get_plugin_apps(self) -> dict[str, Callable[..., Iterable[bytes]]]:
        return dict.fromkeys(_ROUTES, self._serve)

    def _look_for_logs(self) -> None:
        names = (name for top in self._logdirs for _, _, names in os.walk(top) for name in names)
        self._has_logs = any(map(is_event_file, names))

    def _serve(self, environ: Any, start_response: Any) -> Iterable[bytes]:
        from gpumond.report.plugin.routes import respond

        return respond(self._logdirs, environ, start_response)


def _logdirs(logdir: str | None, spec: str | None) -> list[Path]:
    """`--logdir_spec` is a list with commas, in which a path may have `NAME:` before it."""
    paths = [logdir] if logdir else []
    for part in filter(None, (spec or "").split(",")):
        name, colon, path = part.partition(":")
        is_named = colon and "/" not in name and not os.path.splitdrive(part)[0]
        paths.append(path if is_named and not path.startswith("//") else part)
    return [Path(os.path.expanduser(path)) for path in paths if "://" not in path]
