"""Prints the summary of a trace's first steps as JSON. A job runs this for each of its captures."""

import dataclasses
import json
import os
import sys
from pathlib import Path

from gpumond.model.errors import GpumondError
from gpumond.report.analyse.capture.summary import summarize_trace

_NICENESS = 10

if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(_NICENESS)
    try:
        capture = summarize_trace(Path(sys.argv[1]), steps=int(sys.argv[2]))
    except GpumondError as error:
        print(error)
        sys.exit(1)
    print(json.dumps(dataclasses.asdict(capture)))
