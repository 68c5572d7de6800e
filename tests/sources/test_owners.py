import pytest

from gpumond.model.samples import Owner
from gpumond.sources.owners import OwnerLookup

ID = "0123456789ab" + "c" * 52
POD = "1b2c3d4e-0000-1111-2222-333344445555"


def proc(root, cgroup="0::/user.slice", namespace=4026531836, uid=0, comm=b"python3\n"):
    (root / "self/ns").mkdir(parents=True)
    (root / "self/ns/pid").symlink_to(f"pid:[{namespace}]")
    (root / "42").mkdir()
    (root / "42/status").write_text(f"Name:\tx\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n")
    (root / "42/comm").write_bytes(comm)
    (root / "42/cgroup").write_text(cgroup + "\n")
    return OwnerLookup(root)


@pytest.mark.parametrize(
    ("cgroup", "place"),
    [
        ("0::/user.slice/user-1000.slice/session-3.scope", {}),
        ("0::/user.slice/job_12/x", {}),
        ("4:memory:/slurm/uid_1000/job_77/step_0/task_0\n1:cpu:/", {"slurm_job": "77"}),
        ("0::/system.slice/slurmstepd.scope/job_78/step_batch/user/task_0", {"slurm_job": "78"}),
        *[
            (
                f"0::/system.slice/{scope}/s5K1KKYAYG5D00/step_0/user",
                {"slurm_job": "s5K1KKYAYG5D00"},
            )
            for scope in ("slurmstepd.scope", "node1_slurmstepd.scope")
        ],
        ("0::/system.slice/slurmstepd.scope/system", {}),
        ("0::/user.slice/s5K1KKYAYG5D00/step_0", {}),
        (f"3:cpu:/docker/{ID}", {"container": ID[:12]}),
        (f"0::/system.slice/docker-{ID}.scope", {"container": ID[:12]}),
        (f"0::/machine.slice/libpod-{ID}.scope/container", {"container": ID[:12]}),
        (f"5:pids:/kubepods/burstable/pod{POD}/{ID}", {"container": ID[:12], "pod": POD}),
        (
            f"0::/kubepods.slice/kubepods-pod{POD.replace('-', '_')}.slice"
            f"/cri-containerd-{ID}.scope",
            {"container": ID[:12], "pod": POD},
        ),
    ],
)
def test_the_cgroup_tells_the_job_container_and_pod(tmp_path, cgroup, place):
    assert proc(tmp_path, cgroup).of(42) == Owner("root", "python3", **place)


def test_in_a_container_the_owner_is_unknown_rather_than_wrong(tmp_path):
    assert proc(tmp_path, namespace=4026532999).of(42) == Owner()


def test_a_process_that_has_gone_has_no_owner(tmp_path):
    assert proc(tmp_path).of(43) == Owner()


def test_odd_users_and_names_stay_plain(tmp_path):
    owner = proc(tmp_path, uid=987654, comm=b"a\x1b[2J\xff\nb\n").of(42)
    assert owner == Owner("987654", "a\\x1b[2J\ufffd\\nb")
