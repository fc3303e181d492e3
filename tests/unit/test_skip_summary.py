"""The last line of `make test`."""

import pytest

from tests.support.requirements import require_programs, skip_summary


def test_one_line_counts_the_skips_and_one_command_installs_every_missing_package(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(pytest.skip.Exception) as skipped:
        require_programs("lmp", "sshd")
    reasons = [skipped.value.msg, "needs root", "needs mpich-4: apt-get install libmpich-dev", "needs root"]
    assert skip_summary(reasons) == (
        "Skipped 4 for lack of: system packages (2), root (2). "
        "To install the packages: sudo apt-get install lammps libmpich-dev openssh-server"
    )
