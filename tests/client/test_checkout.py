"""The git commit of a program, against what git itself says."""

import os
import shutil
import subprocess
import sys

import pytest

import gpumond
from gpumond.client.process.checkout import commit_at
from tests.support.daemons import run

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def git(directory, *arguments):
    user = "-c", "user.name=test", "-c", "user.email=test@example.org"
    variables = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-C", directory, *user, *arguments]
    return subprocess.check_output(command, env=variables, text=True).strip()


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project/src").mkdir(parents=True)
    git(tmp_path / "project", "init", "--quiet")
    assert commit_at(tmp_path / "project") is None
    git(tmp_path / "project", "commit", "--allow-empty", "--message=first")
    return tmp_path / "project"


def test_branches_packed_branches_worktrees_and_detached_heads(project, tmp_path):
    first = git(project, "rev-parse", "HEAD")
    assert commit_at(project / "src") == first
    git(project, "worktree", "add", "--quiet", "-b", "try/it", "../other")
    git(tmp_path / "other", "commit", "--allow-empty", "--message=second")
    second = git(tmp_path / "other", "rev-parse", "HEAD")
    assert commit_at(tmp_path / "other") == second != first
    git(project, "pack-refs", "--all")
    assert (commit_at(project), commit_at(tmp_path / "other")) == (first, second)
    git(project, "checkout", "--quiet", "--detach", second)
    assert commit_at(project) == second
    (project / ".git/HEAD").write_bytes(b"\xff not a commit")
    assert commit_at(project) is None


def test_the_report_names_the_commit_of_the_script_wherever_it_is_run_from(project):
    (project / "src/train.py").write_text("from gpumond.client import timer\nwith timer('x'): pass")
    run(project / "src/train.py", command=[sys.executable])
    found, commit = gpumond.diagnose(), git(project, "rev-parse", "HEAD")
    assert (found.job.program, found.job.commit) == ("train", commit)
    assert f"<dd>{commit[:12]}</dd>" in found._repr_html_()
