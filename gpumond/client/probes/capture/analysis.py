"""Having a trace summed up by another process, which takes none of the training's GIL or memory."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gpumond.model.captures import Capture
from gpumond.model.errors import GpumondError

_PROGRAM = "gpumond.report.analyse.capture"


class Analysis:
    def __init__(self, trace: Path, steps: int) -> None:
        if getattr(sys, "frozen", False):  # its executable would start the training again
            raise GpumondError("the program has no Python of its own")
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        self._process = subprocess.Popen(
            [sys.executable, "-m", _PROGRAM, trace.name, str(steps)],
            cwd=trace.parent,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the training
        )

    def is_done(self) -> bool:
        return self._process.poll() is not None

    def summary(self) -> Capture:
        self._output.seek(0)
        output = self._output.read().decode(errors="replace").strip()
        if not output.endswith("}"):
            raise GpumondError(output or f"status {self._process.returncode}")
        return Capture.from_dict(json.loads(output.splitlines()[-1]))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output.close()
