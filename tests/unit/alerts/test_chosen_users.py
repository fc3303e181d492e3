"""`--user` on a recording that has everybody."""

import json

from msgspec import structs

from nvtop_py.cli.main import main
from nvtop_py.kernels.rows import kernel_rows
from nvtop_py.model.messages import Event, Layout
from nvtop_py.model.processes import ProcessInfo, ProcessLayout
from nvtop_py.ranks.rows import job_rows
from nvtop_py.recording.chosen_users import of_users
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from tests.support.job_json import job_json
from tests.support.nights import write_night
from tests.support.simulation import arrivals, simulate


def watched(heard, *users):
    session = Session()
    session.ingest(of_users(heard, users))
    assert session.troubles == []
    return session


def test_a_report_has_only_the_chosen_users_jobs_marks_and_findings_and_the_nodes_faults(tmp_path, capsys):
    night = str(write_night(tmp_path / "night"))

    def report(users):
        assert main(["report", night, "--json", "--user", users]) == 0
        return json.loads(capsys.readouterr().out)

    def timeline(users):
        return [(entry["kind"], entry["user"]) for entry in report(users)["timeline"]]

    faults = [("xid", None), ("finding", None)]
    assert timeline("ada") == [("job", "ada"), ("mark", "ada"), *faults]
    assert timeline("bob") == [("job", "bob"), ("finding", "bob"), *faults]
    assert len(timeline("ada, bob")) == 6
    assert report("eve")["warnings"] == ["only the jobs of eve are listed, and none was seen"]


def test_another_users_ranks_kernels_and_findings_are_gone_but_the_gpus_are_not():
    assert {"rank-imbalance", "gpu-underfilled"} <= {finding.id for finding in simulate("tour", 12).findings}
    session = watched(arrivals("tour", 12), "ada")
    (node,) = session.snapshot.ordered
    assert (job_rows(session.snapshot), kernel_rows(node.kernels), node.processes.everyone()) == ([], [], [])
    assert session.findings == []
    assert node.gpus.mean("busy_pct").min() > 50


def test_the_chosen_users_own_figures_are_unchanged():
    whole, own = simulate("tour", 12), watched(arrivals("tour", 12), "demo")
    assert own.findings == whole.findings
    assert job_json(job_rows(own.snapshot)[0]) == job_json(job_rows(whole.snapshot)[0])


def test_kernels_and_usage_stay_with_their_process_when_others_are_taken_out():
    def with_two_users(arrival):
        if not (isinstance(arrival.message, Layout) and (layout := arrival.message.processes)):
            return arrival
        processes = tuple(
            structs.replace(each, user="ada" if each.rank % 2 else "bob") for each in layout.processes
        )
        return arrival._replace(
            message=structs.replace(arrival.message, processes=structs.replace(layout, processes=processes))
        )

    heard = list(map(with_two_users, arrivals("straggler", 12)))
    whole, own = (watched(heard, *users).snapshot.ordered[0] for users in (("ada", "bob"), ("ada",)))
    assert [usage.process.rank for usage in own.processes.everyone()] == [1, 3, 5, 7]
    assert own.processes.everyone() == whole.processes.everyone()[1::2]
    assert kernel_rows(own.kernels) == [row for row in kernel_rows(whole.kernels) if row.rank % 2] != []


def test_a_run_that_names_no_user_is_shown_only_to_the_owner_of_its_processes():
    def heard_by(user):
        process = Layout(processes=ProcessLayout((ProcessInfo(7, user="ada", run="r"),)))
        messages = [Event("start", 0, "./app", run="r"), process, Event("output", 1, "loss 3", run="r")]
        kept = of_users([Arrival("n", message, 0.0) for message in messages], [user])
        return [arrival.message.text for arrival in kept if isinstance(arrival.message, Event)]

    assert (heard_by("ada"), heard_by("bob")) == (["./app", "loss 3"], [])
