"""The Kubernetes and Slurm files of deploy/."""

import os
import shlex
import sys

import pytest
import yaml

from gpumond.logs.layout import host_name
from gpumond.logs.reader import read_run
from tests.support.daemons import CHECKOUT, run
from tests.support.metrics import ANY_PORT, get, metrics_url

DEPLOY = CHECKOUT / "deploy"

# Stands in for srun on one node: drops its options and runs the command.
SRUN = 'while [[ $1 == --* ]]; do shift; done; exec "$@"'


@pytest.fixture
def daemon_set():
    return yaml.safe_load((DEPLOY / "kubernetes/daemonset.yaml").read_text())


@pytest.mark.parametrize("version", ["1.28", "1.34"])
def test_the_daemon_set_fits_the_kubernetes_schema(daemon_set, version):
    kubernetes_validate = pytest.importorskip("kubernetes_validate")
    assert kubernetes_validate.validate(daemon_set, version, strict=True) == version
    daemon_set["spec"]["template"]["spec"]["hostPid"] = True
    with pytest.raises(kubernetes_validate.ValidationError, match="hostPid"):
        kubernetes_validate.validate(daemon_set, version, strict=True)


@pytest.mark.parametrize(
    ("labels", "runs"),
    [
        ({}, True),
        ({"client": "true", "device-plugin": "true"}, True),
        ({"client": "true", "device-plugin": "false"}, True),
        ({"client": "false"}, False),
        *[
            ({label: f"paused-for-{what}"}, False)
            for label in ("client", "device-plugin")
            for what in ("driver-upgrade", "mig-change")
        ],
    ],
)
def test_the_daemon_set_steps_aside_for_the_gpu_operator(daemon_set, labels, runs):
    affinity = daemon_set["spec"]["template"]["spec"]["affinity"]["nodeAffinity"]
    (term,) = affinity["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    node = {f"nvidia.com/gpu.deploy.{name}": value for name, value in labels.items()}
    rules = term["matchExpressions"]
    assert {rule["operator"] for rule in rules} == {"NotIn"}
    assert all(node.get(rule["key"]) not in rule["values"] for rule in rules) == runs


def test_the_line_that_makes_the_operator_wait_is_a_node_selector_once_uncommented():
    text = (
        (DEPLOY / "kubernetes/daemonset.yaml").read_text().replace("# nvidia.com/", "nvidia.com/")
    )
    selector = yaml.safe_load(text)["spec"]["template"]["spec"]["nodeSelector"]
    assert selector == {"nvidia.com/gpu.present": "true", "nvidia.com/gpu.deploy.client": "true"}


def test_its_arguments_start_a_daemon_that_passes_its_probes(daemon_set, driver, start):
    (container,) = daemon_set["spec"]["template"]["spec"]["containers"]
    (port,) = container["ports"]
    command, *flags = container["args"]
    assert command == "start"
    assert f"--prometheus=0.0.0.0:{port['containerPort']}" in flags
    url = metrics_url(start(*flags, "--prometheus", ANY_PORT))
    for probe in (container[kind]["httpGet"] for kind in ("livenessProbe", "readinessProbe")):
        assert probe["port"] == port["name"]
        assert get(url.replace("/metrics", probe["path"]))[0] == 200


def test_the_slurm_job_monitors_its_command_and_keeps_its_status(driver, tmp_path):
    (tmp_path / "bin").mkdir()
    gpumond = f'exec {shlex.quote(sys.executable)} -m gpumond "$@"'
    for name, script in {"srun": SRUN, "gpumond": gpumond}.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}
    done = run(
        *("bash", "-c", "exit 3"),
        command=["bash", DEPLOY / "slurm/job.sbatch"],
        env={**slurm, "PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"},
    )
    assert done.returncode == 3
    assert "Stopped PID" in done.stdout
    assert "busy GPU-hours" in done.stdout
    entries = read_run(tmp_path / "runs/7" / host_name() / "gpu_1")
    assert any(entry.scalars.get("memory_used") == 1001 for entry in entries)
