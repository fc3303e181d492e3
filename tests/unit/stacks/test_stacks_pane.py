"""What the Stacks pane asks for when it opens."""

from unittest.mock import Mock

from nvtop_py.widgets.base.pane import Shell
from nvtop_py.widgets.panes.stacks import StacksPane
from tests.support.simulation import simulate


def test_simulated_processes_that_are_no_ranks_are_not_asked():
    """The tour has six ranks, and two processes of HPL whose pids may be those of real ones."""
    shell = Mock(spec=Shell)
    StacksPane(shell).open(simulate("tour", 3).snapshot)
    asked, _ = shell.take_stacks.call_args.args
    assert sorted(process.pid for process in asked) == list(range(41_000, 41_006))
