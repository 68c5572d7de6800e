"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import shlex
import sys
from pathlib import Path
from typing import get_args

import pytest

from gpumond.cli import main
from gpumond.daemon.settings import load_settings
from gpumond.report.findings.finding import FindingKind
from tests.support.daemons import CHECKOUT, run, run_python

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]

# What the examples take for granted.
GIVEN = """
import torch
model = torch.nn.Sequential()
model.add_module("encoder", torch.nn.Sequential(torch.nn.Linear(4, 4)))
batch = torch.ones(2, 4)
loader = val_loader = [batch] * 20
matrices = [torch.ones(8, 8)]
def train(): pass
def Trainer(*_, callbacks): pass
"""


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


def test_the_python_examples_run(driver):
    examples = [f"exec({block!r}, dict(globals()))" for block in blocks("python")]
    done = run_python("\n".join([GIVEN, *examples]), env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    assert len(examples) >= 6
    assert list(Path("runs").glob("gpu_0/*tfevents*"))


def test_the_commands_run(driver, tmp_path):
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    lines = [line for line in dict.fromkeys(lines) if re.search(r"(^| |\()gpumond [a-z]", line)]
    lines = [line for line in lines if not re.match("kubectl|docker|sudo", line)]
    for line in (line for line in lines if "--prometheus" in line):  # its port is not ours to take
        flags = main.commands["start"].make_context("", shlex.split(line, comments=True)[2:]).params
        assert load_settings({k: v for k, v in flags.items() if k != "config"}).prometheus
    Path("train.py").write_text(
        "from gpumond.client import timer\nfor _ in timer.steps(range(50)): timer.count(samples=1)"
    )
    driver.set(0, utilization=0, used_mib=0)
    python = shlex.quote(sys.executable)
    for name, command in {"gpumond": f"{python} -m gpumond", "python": python}.items():
        (tmp_path / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (tmp_path / name).chmod(0o755)
    script = [line.replace("--duration 5", "") for line in lines if "--prometheus" not in line]
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "GPUMOND_DURATION": "0.6"}
    done = run("-exc", "\n".join(script), command=["bash"], env=variables | {"TMPDIR": "."})
    assert done.returncode == 0, done.stderr
    assert len(script) >= 10


def test_the_files_are_valid():
    for block in blocks("toml"):
        Path("example.toml").write_text(block)
        assert load_settings({}, "example.toml")
    assert all(map(json.loads, blocks("json")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_each_kind_of_finding_has_its_rule_stated():
    section = (CHECKOUT / "docs/report.md").read_text().partition("## Findings")[2]
    stated = re.findall(r"^\| `(\w+)` \|", section.partition("\n## ")[0], re.MULTILINE)
    assert set(stated) - {"kind"} == set(get_args(FindingKind))
