"""The systemd units, their sample settings, and the container's health check."""

import errno
import re
import shutil
import subprocess
import sys

import pytest

from gpumond.daemon.settings import load_settings
from gpumond.workflows.status import SERVICE_LOGDIR
from tests.support.daemons import CHECKOUT, run

SYSTEMD = CHECKOUT / "systemd"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize(("name", "scope"), [("gpumond", "--system"), ("gpumond-user", "--user")])
def test_systemd_accepts_the_unit(tmp_path, name, scope):
    unit = (SYSTEMD / f"{name}.service").read_text()
    installed = re.sub(r"(?m)^ExecStart=\S+", f"ExecStart={sys.executable}", unit)
    (tmp_path / "gpumond.service").write_text(installed)
    command = ["systemd-analyze", scope, "verify", tmp_path / "gpumond.service"]
    done = run(command=command, env={"XDG_RUNTIME_DIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    assert "gpumond" not in done.stdout + done.stderr


@pytest.mark.parametrize("name", ["gpumond", "gpumond-user"])
def test_the_units_command_starts_a_daemon_with_the_sample_settings(driver, start, name):
    flags = re.search(r"--config \S+ (.*)", (SYSTEMD / f"{name}.service").read_text())[1]
    start("--config", SYSTEMD / "gpumond.toml", *flags.split()).next_up()


def test_the_sample_settings_work_with_their_comments_removed(tmp_path):
    sample = (SYSTEMD / "gpumond.toml").read_text()
    (tmp_path / "all.toml").write_text(re.sub(r"(?m)^# (\w+ = )", r"\1", sample))
    settings = load_settings({}, "all.toml")
    assert (settings.logdir, settings.keep_s) == (SERVICE_LOGDIR, 90 * 86_400)
    alerting = {name: value for name, value in vars(settings).items() if name.startswith("alert")}
    assert alerting.items() <= vars(load_settings({})).items(), "the sample shows the defaults"


def test_the_install_script_explains_itself():
    done = subprocess.run([SYSTEMD / "install", "--nonsense"], capture_output=True, text=True)
    assert done.returncode == 2
    assert "--uninstall" in done.stderr


def test_the_health_check_passes_only_while_a_gpu_is_sampled_and_logged(driver, start):
    def check():
        return run("-m", "gpumond.daemon.health", command=[sys.executable])

    assert "No daemon" in check().stderr
    driver.remove()
    daemon = start("--wait", env=driver.faulty_machine)
    daemon.wait(lambda: "Waiting for the NVIDIA driver" in check().stderr)
    assert check().returncode == 1
    driver.heal()
    daemon.wait(lambda: check().returncode == 0)
    driver.break_disk(daemon.logdir / "gpu_0", errno.EROFS)
    daemon.wait(lambda: "Read-only file system" in check().stderr)
    assert "Read-only file system" in run("status").stdout
