import sys

from tests.support.daemons import CHECKOUT, run


def test_a_short_soak_stays_flat_and_accounts_for_every_sample():
    flags = ["--samples=1500", "--faults=8", "--longest-fault=1.5", "--interval=0.02", "--seed=1"]
    done = run(CHECKOUT / "scripts/soak", *flags, command=[sys.executable])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Faults: 8, of 8 kinds" in done.stdout
    assert " read back from " in done.stdout
