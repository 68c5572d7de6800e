"""A small training step, and reading back what its captures have left."""

import gzip
import inspect
import json

import torch
from torch import nn

from gpumond.logs.reader import find_runs
from gpumond.model.captures import CaptureNote
from gpumond.report.build import Request, build_report
from tests.client.support import logged

_model = nn.Linear(256, 256)


def train_step():
    outputs = _model(torch.ones(256, 256))  # the product
    outputs.sum().backward()


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def report_on(logdir):
    return build_report(Request([logdir]))[0]


def notes_in(logdir):
    return [note for run in find_runs(logdir) for note in logged(run, CaptureNote)]


def captured_steps(logdir):
    return [(capture.first_step, capture.steps) for capture in report_on(logdir).captures]


def events_of(trace):
    with gzip.open(trace) as file:
        return json.load(file)["traceEvents"]
