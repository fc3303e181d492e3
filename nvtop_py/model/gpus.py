"""GPUs and their NVLinks."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from nvtop_py.model import wrong_lengths
from nvtop_py.model.times import Seconds

# One character per link in `GpuSample.link_states`.
LINK_UP = "u"
LINK_ASLEEP = "s"
LINK_DOWN = "d"  # inactive, though this machine should have it up
LINK_UNWIRED = "n"
LINK_UNREAD = "?"

LINK_ERRORS = ("replay", "recovery", "crc", "other")

FabricState = Literal["not started", "in progress", "done", "failed"]

# What the link counters of a GPU hold: each link's payload, each link's bytes with protocol overhead,
# only the sum over its links, or nothing.
LinkCounter = Literal["payload", "raw", "total", "none"]

# Read every tick. A reader goes by `GpuLayout.gauges`, so adding one needs no new format.
GAUGES = (
    "busy_pct",
    "sm_active_pct",
    "sm_occupancy_pct",
    "tensor_pct",
    "fp64_pct",
    "fp32_pct",
    "memory_bandwidth_pct",
    "memory_busy_pct",  # the share of time in which memory was read or written; every generation has it
    "memory_used_bytes",
    "power_w",
    "temperature_c",
    "sm_clock_mhz",
    "memory_clock_mhz",
    "throttle_bits",  # see THROTTLE_REASONS
    "fan_pct",
    "encoder_pct",
    "decoder_pct",
    "pcie_tx_bytes_per_s",
    "pcie_rx_bytes_per_s",
    "pcie_generation",
    "pcie_width",
    "c2c_tx_bytes_per_s",
    "c2c_rx_bytes_per_s",
)
# The gauges that only GPM or DCGM gives, and why a GPU without GPM lacks them.
PROFILED = GAUGES[1:7]
NO_UUID = "GPU-unknown-"  # with its index, this identifies a GPU whose UUID cannot be read
NEEDS_DCGM = "this GPU has no GPM, so only DCGM can measure it (--dcgm, or d in the GPUs pane)"

# Read with the tables. Energy and ECC count from the driver's start, rows and pages over the GPU's life.
COUNTERS = (
    "energy_j",
    "ecc_corrected",
    "ecc_uncorrected",
    "rows_remapped",  # before Ampere: pages retired
    "remap_pending",  # 1 while a repair waits for a reset
    "remap_failed",  # 1 once a memory bank has no spare row left
    "pcie_replays",
)

# Why the clocks are below their maximum, by NVML's bit.
THROTTLE_REASONS = {
    0x001: "idle",
    0x002: "clocks set by the user",
    0x004: "power cap",
    0x008: "hardware slowdown",
    0x010: "sync boost",
    0x020: "too hot",
    0x040: "too hot (hardware)",
    0x080: "power brake",
    0x100: "display clock",
    0x200: "board limit",
    0x400: "reliability",
}


class LinkInfo(Struct, frozen=True, omit_defaults=True):
    id: int
    peer_kind: Literal["gpu", "switch", "cpu"] | None = None
    peer_pci: str | None = None  # spelled as `GpuInfo.pci`
    version: str | None = None
    capacity_bytes_per_s: float | None = None  # payload, one way


class GpuUser(Struct, frozen=True, omit_defaults=True):
    """A process that holds a GPU. The pid is the driver's, so inside a container it may be the host's."""

    pid: int
    graphics: bool = False  # it only draws, as a display server does
    mps: bool = False  # a client of the Multi-Process Service
    mig_instance: int | None = None  # `MigInstance.id`


class MigInstance(Struct, frozen=True, omit_defaults=True):
    id: int  # of the GPU instance; several compute instances may share one
    uuid: str
    profile: str = ""  # such as "3g.40gb"
    sm_count: int | None = None
    memory_bytes: int | None = None


class GpuInfo(Struct, frozen=True, omit_defaults=True):
    index: int
    uuid: str
    name: str
    pci: str = ""
    sm_count: int | None = None
    compute_capability: tuple[int, int] | None = None
    memory_bytes: int | None = None
    power_limit_w: float | None = None
    mig: bool = False
    links: tuple[LinkInfo, ...] = ()
    link_counter: LinkCounter = "none"
    link_note: str | None = None  # why there are no links, or no per-link counts
    fabric: FabricState | None = None  # None without NVSwitches, and before Hopper
    users: tuple[GpuUser, ...] = ()
    error: str | None = None  # set while the GPU is lost or does not answer
    minor: int | None = None  # the N of /dev/nvidiaN
    sm_source: Literal["gpm", "dcgm"] | None = None  # where `sm_active_pct` comes from
    unified_memory: bool = False  # it shares the host's memory, and its memory figures are the host's
    mig_instances: tuple[MigInstance, ...] = ()
    max_sm_clock_mhz: int | None = None
    slowdown_temperature_c: int | None = None
    pcie_max_generation: int | None = None  # the best that the GPU and its slot can do together
    pcie_max_width: int | None = None
    pcie_sampled: bool = False  # its PCIe rates are a 20 ms sample each tick, not the mean over the tick
    c2c: bool = False  # it has a chip-to-chip link to the CPU
    missing: dict[str, str] = {}  # why a gauge or counter is unknown, by its name
    fabric_faults: tuple[str, ...] = ()  # what the fabric reports as wrong, such as "bandwidth is degraded"
    link_bandwidth_mode: str | None = None  # set if reduced: "off", "half", "8 links" and the like
    faults: tuple[str, ...] = ()  # what the driver knows to be wrong; `gpus.xids.DRIVER_FAULTS` explains each

    @property
    def known_uuid(self) -> str | None:
        return None if self.uuid.startswith(NO_UUID) else self.uuid

    @property
    def fabric_is_down(self) -> bool:
        return self.fabric not in (None, "done")

    @property
    def switched(self) -> bool:
        """Tells whether its links lead to NVSwitches."""
        return any(link.peer_kind == "switch" for link in self.links)

    @property
    def only_draws(self) -> bool:
        """Tells whether every process that holds it is a display server or the like."""
        return bool(self.users) and all(user.graphics for user in self.users)

    @property
    def mps(self) -> bool:
        return any(user.mps for user in self.users)


class GpuLayout(Struct, frozen=True, omit_defaults=True):
    gpus: tuple[GpuInfo, ...] = ()
    gauges: tuple[str, ...] = ()
    counters: tuple[str, ...] = ()
    driver: str | None = None
    cuda: str | None = None  # the newest CUDA that the driver runs
    note: str | None = None  # why there are no GPUs, and what to do
    broken: bool = False  # a driver, or NVIDIA hardware, is there but does not work
    hidden: int = 0  # GPUs of this node that a cgroup or container hides from the collector
    starting: bool = False  # the driver has not answered yet; after a minute it counts as broken


class GpuSample(Struct, frozen=True, omit_defaults=True):
    """Per-link arrays run over the GPUs in order, and over each GPU's `links` in order."""

    mono_s: tuple[Seconds, ...] = ()  # when each GPU was read; it stays the same for one that does not answer
    gauges: tuple[float | None, ...] = ()  # per GPU, in the order of `GpuLayout.gauges`
    link_states: str = ""
    link_bytes: tuple[int, ...] = ()  # per link: sent, received
    link_total_bytes: tuple[int, ...] = ()  # per GPU: sent, received; only if some GPU counts "total"
    # Tables.
    link_raw_bytes: tuple[int, ...] | None = None  # per link: sent, received
    link_errors: tuple[int, ...] | None = None  # per link, in the order of LINK_ERRORS
    counters: tuple[int, ...] | None = None  # per GPU, in the order of `GpuLayout.counters`
    # These also travel whenever the users or instances change.
    user_memory_bytes: tuple[int | None, ...] | None = None  # per GPU, and there per user
    user_busy_pct: tuple[int | None, ...] | None = None
    mig_used_bytes: tuple[int | None, ...] | None = None  # per GPU, and there per MIG instance

    def mismatches(self, layout: GpuLayout) -> Iterator[str]:
        gpus, links = len(layout.gpus), sum([len(gpu.links) for gpu in layout.gpus])
        yield from wrong_lengths(
            self,
            mono_s=gpus,
            gauges=gpus * len(layout.gauges),
            counters=gpus * len(layout.counters),
            link_states=links,
            link_bytes=2 * links,
        )
        optional = {
            "link_total_bytes": 2 * gpus,
            "link_raw_bytes": 2 * links,
            "link_errors": len(LINK_ERRORS) * links,
        }
        if self.user_memory_bytes is not None or self.mig_used_bytes is not None:
            users = optional["user_busy_pct"] = sum(len(gpu.users) for gpu in layout.gpus)
            instances = sum(len(gpu.mig_instances) for gpu in layout.gpus)
            yield from wrong_lengths(self, user_memory_bytes=users, mig_used_bytes=instances)
        yield from (
            name for name, size in optional.items() if len(getattr(self, name) or ()) not in (0, size)
        )
