"""What a finding costs decides its order and its severity."""

import pytest
from msgspec.structs import replace

import nvtop_py
from nvtop_py.cli.main import main
from nvtop_py.core.finding import Finding
from nvtop_py.core.settings import (
    FindingSettings,
    Theme,
    chosen_theme,
    judging_by,
    save_setting,
    settings_path,
)
from nvtop_py.session.prices import graded
from tests.support.budget_stories import Process, told, watched
from tests.support.link_stories import Story
from tests.support.recordings import write_recording
from tests.support.simulation import arrivals, simulate


def finding(name, severity="warning", lost_pct=None, **facts):
    return Finding(name, severity, "", "", "", job="job", lost_pct=lost_pct, **facts)


@pytest.mark.parametrize(
    ("waiting", "warn_at_pct", "severity"),
    [(0.28, 15, "info"), (0.32, 15, "warning"), (0.28, 10, "warning"), (0.9, 50, "info")],
)
def test_a_straggler_is_a_warning_from_the_chosen_loss(waiting, warn_at_pct, severity):
    with judging_by(FindingSettings(warn_at_pct)):
        log = watched(Process(mpi=0.0), Process(mpi=waiting, wait=waiting))
        assert told(log) == [("rank-imbalance", severity, None)]
        assert log.session.findings[0].lost_pct == pytest.approx(50 * waiting)


def test_faults_lead_and_then_the_dearest_comes_first():
    findings = [
        finding("mpi-bound", "info", 60),
        finding("gpu-held-idle", "info"),
        finding("rank-imbalance", lost_pct=20),
        finding("gpu-starved", lost_pct=70),
        finding("nvlink-unused", lost_pct=2),
        finding("rank-stalled"),
        finding("cores-oversubscribed", lost_pct=12),
    ]
    assert [(each.id, each.severity) for each in graded(findings)] == [
        *((name, "warning") for name in ("rank-stalled", "gpu-starved", "rank-imbalance", "nvlink-unused")),
        *((name, "info") for name in ("mpi-bound", "cores-oversubscribed", "gpu-held-idle")),
    ]


def test_a_slowdown_is_told_in_place_of_the_loss_that_it_names():
    slowed, late = (
        finding("job-slowed", lost_pct=20, ranks=(5,)),
        finding("rank-imbalance", lost_pct=18, ranks=(5,)),
    )
    assert graded([late, slowed]) == [slowed]
    assert len(graded([replace(late, ranks=(2,)), slowed])) == 2
    assert graded([late, replace(slowed, lost_pct=11)])[0] == late


def test_idle_links_cost_the_share_of_communication_only_where_that_is_known():
    (measured,) = simulate("hpl", 15).findings
    assert (measured.severity, measured.lost_pct) == ("warning", pytest.approx(0, abs=2))
    (unseen,) = (each for each in simulate("tour", 15).findings if each.id == "nvlink-unused")
    assert (unseen.severity, unseen.lost_pct) == ("warning", None)
    assert Story(fabric="not started").watch(3).session.findings[0].lost_pct is None


@pytest.fixture
def report(tmp_path, capsys):
    write_recording(tmp_path / "r", arrivals("underfilled", 15))

    def text(*flags, status=0):
        assert main(["report", str(tmp_path / "r"), "--full", *flags]) == status
        return "".join(capsys.readouterr())

    return text


def test_flags_beat_the_settings_file_and_do_not_outlast_their_command(report):
    save_setting(settings_path(), "mute", "gpu-underfilled, mpi-bound")
    save_setting(settings_path(), "warn-at", "90 %")
    assert chosen_theme({}) == Theme(*chosen_theme({}, saved=False))
    assert "gpu-underfilled" not in (saved := report()) and "info rank-imbalance" in saved
    assert "gpu-underfilled" in (flagged := report("--mute", "cores-idle", "--warn-at", "10"))
    assert "warning rank-imbalance" in flagged
    assert len(simulate("underfilled", 15).findings) == 2


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--mute", "rank-imbalence"], "no finding 'rank-imbalence'; choose from"),
        *((["--warn-at", bad], f"'{bad}' is not a percentage") for bad in ("much", "101", "nan", "")),
    ],
)
def test_a_mistyped_flag_is_refused(report, flags, named):
    assert named in report(*flags, status=2)


def test_a_mistake_in_the_settings_file_is_named_with_its_line(report):
    save_setting(settings_path(), "warn-at", "-3")
    assert "settings.conf:1: warn-at: '-3' is not a percentage" in report(status=1)


def test_the_api_takes_both_settings_for_one_call_alone(tmp_path):
    write_recording(path := tmp_path / "r", arrivals("underfilled", 15))

    def told(result):
        return {each.id: each.severity for each in result.findings}

    usual, chosen = {"gpu-underfilled": "warning", "rank-imbalance": "warning"}, {"rank-imbalance": "info"}
    assert told(nvtop_py.report(path, warn_at=90, mute=["gpu-underfilled"])) == chosen
    assert told(nvtop_py.report(path)) == usual
    ticks = nvtop_py.replay(path, warn_at=90, mute="gpu-underfilled, mpi-bound"), nvtop_py.replay(path)
    assert [*map(told, [*zip(*ticks, strict=True)][-1])] == [chosen, usual]


@pytest.mark.parametrize(
    ("keywords", "named"),
    [({"mute": ["mpi-bond"]}, "mute: there is no finding 'mpi-bond'"), ({"warn_at": 101}, "warn_at: '101'")],
)
def test_the_api_refuses_a_mistyped_setting_before_it_starts_a_collector(keywords, named):
    for call in (nvtop_py.status, lambda **given: next(nvtop_py.watch(**given))):
        with pytest.raises(nvtop_py.UserError, match=named):
            call(**keywords)
    with pytest.raises(nvtop_py.UserError, match=named), nvtop_py.measure(**keywords):
        pass
