"""Sets the findings on what record.py wrote against the real savings. It needs no GPU or torch.

python scripts/kernel_cases/check.py DIR
"""

import json
import sys
from pathlib import Path

from gpumond.report.build import Request, build_report

HERE = Path(__file__).parent
HINTED = ["tf32"]


def step_ms(directory, case):
    return json.loads((directory / f"{case}.step").read_text())["step_ms"]


def is_marked(location, word):
    """Whether the comment at the end of that line holds the word."""
    lines = (HERE / Path(location.file).name).read_text().splitlines()
    return word in lines[location.line - 1].partition("#")[2].split()


def judged(directory, case):
    model, fault, mode = case.split("-")
    report = build_report(Request([directory / f"{case}.json.gz"]))[0]
    if fault == "mended":
        return not report.findings, " ".join(finding.title for finding in report.findings)
    real_ms = step_ms(directory, case) - step_ms(directory, f"{model}-mended-{mode}")
    found = report.findings
    if fault in HINTED:
        found = [hint for hint in report.hints if hint.cause == fault]
    if not found:
        return False, f"nothing found; the real saving is {real_ms:.2f} ms"
    first = found[0]
    ratio = first.cost.ms_per_step / real_ms
    word = {"eager": fault, "graph": "graph"}.get(mode, "compiled")
    is_right = (first.cause or "operator") == fault and is_marked(first.location, word)
    told = f"{first.cause} at {first.location}: {first.cost.ms_per_step:.2f} of {real_ms:.2f} ms"
    return is_right and 0.5 <= ratio <= 2, f"{told} ({ratio:.2f})"


if __name__ == "__main__":
    traces = Path(sys.argv[1])
    for each in sorted(path.stem for path in traces.glob("*.step")):
        passed, text = judged(traces, each)
        print(f"{'ok  ' if passed else 'MISS'} {each:36} {text}")
