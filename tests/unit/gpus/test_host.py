"""The host's CPU, memory and network, from the real /proc and a made-up /sys."""

import math
import os
import time

import psutil
import pytest

from nvtop_py.collectors.host import HostSource
from nvtop_py.collectors.source import Moment
from nvtop_py.model.host import HostLayout, HostSample
from nvtop_py.model.messages import Layout, Sample
from nvtop_py.session.session import Session
from nvtop_py.transport.stream import Arrival
from tests.support.standin_driver import write_files


def port(name, sent, received, layer="InfiniBand", state="4: ACTIVE"):
    facts = {"state": state, "link_layer": layer, "counters/port_xmit_data": sent}
    facts["counters/port_rcv_data"] = received
    return {f"sys/class/infiniband/{name}/ports/1/{file}": text for file, text in facts.items()}


def interface(name, sent, received, kind=1, physical=True):
    facts = {"type": kind, "operstate": "up", "statistics/tx_bytes": sent, "statistics/rx_bytes": received}
    facts |= {"device/vendor": "0x15b3"} if physical else {}
    return {f"sys/class/net/{name}/{file}": text for file, text in facts.items()}


@pytest.fixture
def host_after(tmp_path, monkeypatch):
    """The history after a reading of each set of files, two seconds apart."""
    monkeypatch.setenv("NVTOP_PY_SYSTEM_ROOT", str(tmp_path))

    def read(*states):
        source, session = HostSource(), Session()
        for tick, files in enumerate(states):
            write_files(tmp_path, files)
            reading = source.read(Moment(2 * tick, 0, False, Layout()))
            session.ingest([Arrival("node", Layout(host=reading.layout), tick)])
            session.ingest([Arrival("node", Sample(2 * tick, 0, host=reading.sample), tick)])
        return session.snapshot.nodes["node"].host

    return read


def test_infiniband_counts_four_byte_words_and_nothing_is_counted_twice(host_after):
    def files(step):
        return (
            port("mlx5_0", 1000 * step, 10 * step)
            | port("mlx5_1", 500 * step, 0)
            | port("mlx5_2", 25 * step, 0, layer="Ethernet")
            | port("mlx5_3", 7 * step, 0, state="1: DOWN")
            | interface("eth0", 600 * step, 80 * step)
            | interface("bond0", 600 * step, 80 * step, physical=False)
            | interface("ib0", 999 * step, 0, kind=32)
            | interface("lo", 999 * step, 0, kind=772, physical=False)
        )

    host = host_after(files(1), files(2))
    rates = [
        host.mean(f"{kind}_{way}_bytes_per_s") for kind in ("infiniband", "ethernet") for way in ("tx", "rx")
    ]
    assert [2 * rate for rate in rates] == [6000, 40, 700, 80]
    assert (host.mean("infiniband_tx_bytes_per_s"), host.mean("ethernet_rx_bytes_per_s")) == (3000, 40)


def test_aws_efa_is_counted_from_its_hardware_counters_and_no_other_port_is_counted_twice(host_after):
    def files(step):
        efa = {"state": "4: ACTIVE", "link_layer": "Unknown"}
        efa |= {"hw_counters/tx_bytes": 9000 * step, "hw_counters/rx_bytes": 70 * step}
        return (
            {f"sys/class/infiniband/rdmap16s27/ports/1/{file}": text for file, text in efa.items()}
            | port("bnxt_re0", 25 * step, 0, layer="Ethernet")
            | {"sys/class/infiniband/bnxt_re0/ports/1/hw_counters/tx_bytes": 100 * step}
        )

    host = host_after(files(1), files(2))
    assert (host.mean("ethernet_tx_bytes_per_s"), host.mean("ethernet_rx_bytes_per_s")) == (9100 / 2, 70 / 2)


def test_a_container_counts_its_virtual_interface_and_has_no_infiniband(host_after):
    host = host_after(interface("eth0", 0, 0, physical=False), interface("eth0", 50, 0, physical=False))
    assert (host.mean("ethernet_tx_bytes_per_s"), host.has("infiniband")) == (25, False)
    assert math.isnan(host.mean("infiniband_tx_bytes_per_s"))


@pytest.mark.parametrize("second", [0, "N/A (no PMA)"])
def test_a_counter_that_is_reset_or_unreadable_gives_no_rate(host_after, second):
    assert math.isnan(host_after(port("a", 900, 9), port("a", second, 9)).latest("infiniband_tx_bytes_per_s"))


def test_cpu_and_memory_are_those_that_psutil_reads():
    reading = HostSource().read(Moment(0, 0, True, Layout()))
    times, memory = psutil.cpu_times(), psutil.virtual_memory()
    busy, total = reading.sample.cpu_ticks
    assert (total - busy) / 100 == pytest.approx(times.idle + times.iowait, abs=psutil.cpu_count())
    assert (reading.layout.cores, reading.layout.memory_bytes) == (psutil.cpu_count(), memory.total)
    assert reading.sample.memory_used_bytes == pytest.approx(memory.total - memory.available, abs=2**30)


def test_cpu_use_is_the_busy_share_of_the_ticks_between_samples():
    session = Session()
    session.ingest([Arrival("node", Layout(host=HostLayout(4)), 0)])
    for second, ticks in enumerate([(9000, 10_000), (9100, 10_400)]):
        session.ingest([Arrival("node", Sample(second, 0, host=HostSample(ticks)), second)])
    assert session.snapshot.nodes["node"].host.mean("cpu_pct") == 25


def test_a_core_that_spins_is_busy_and_the_load_is_the_kernels():
    source, cores = HostSource(), os.sched_getaffinity(0)
    first = source.read(Moment(0, 0, True, Layout())).sample
    os.sched_setaffinity(0, {max(cores)})
    try:
        until_s = time.monotonic() + 0.4
        while time.monotonic() < until_s:
            pass
        sample = source.read(Moment(1, 0, True, Layout())).sample
    finally:
        os.sched_setaffinity(0, cores)
    assert (set(first.core_tenths), sample.core_tenths[max(cores)] in "89") == ({"-"}, True)
    assert sample.load[2] == pytest.approx(os.getloadavg()[2], abs=0.5)
    assert source.read(Moment(2, 0, False, Layout())).sample.core_tenths == ""


@pytest.mark.parametrize("wrong", [{"core_tenths": "1²3"}, {"load": (1.0,)}, {"load": (1, 2, math.inf)}])
def test_impossible_cores_and_loads_are_refused(wrong):
    assert list(HostSample(**wrong).mismatches(HostLayout())) == list(wrong)
