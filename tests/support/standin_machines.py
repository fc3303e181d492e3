"""The machines that the stand-in driver can be. In a `Gpu`, None is what the GPU does not support."""

from dataclasses import dataclass, field

GIB = 2**30
INACTIVE, ACTIVE, ASLEEP, TRAFFIC_DISABLED = range(4)
TO_GPU, TO_SWITCH, TO_UNKNOWN = 0, 2, 255
COMPUTE, GRAPHICS, MPS = range(3)
NO_ERROR_COUNTERS, BY_CALL, BY_HOPPER_FIELDS, BY_BLACKWELL_FIELDS = range(4)
# NVML's statuses, for `Gpu.status` and `Machine.init_status`.
NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN_ERROR = 4, 9, 15, 18, 999

RAW_PER_PAYLOAD = 1.4
RAW_IDLE_BYTES_PER_S = 2**20


@dataclass
class Link:
    state: int = INACTIVE
    peer_type: int = TO_UNKNOWN
    peer_bus: int = 0xFF  # this one stands for FFFFFFFF:FF:FF.0
    tx_bytes_per_s: float = 0  # payload; it flows only while the link is active
    rx_bytes_per_s: float = 0
    bytes: list = field(default_factory=lambda: [0.0, 0.0])  # sent and received so far
    raw_bytes: list = field(default_factory=lambda: [0.0, 0.0])
    errors: list = field(default_factory=lambda: [0, 0, 0, 0])  # replay, recovery, CRC, other

    @property
    def rates(self):
        return [rate * (self.state == ACTIVE) for rate in (self.tx_bytes_per_s, self.rx_bytes_per_s)]

    @property
    def raw_rates(self):
        return [rate * RAW_PER_PAYLOAD + RAW_IDLE_BYTES_PER_S * (self.state == ACTIVE) for rate in self.rates]


@dataclass
class User:
    pid: int
    memory_bytes: int | None = 4 * GIB
    busy_pct: int = 0
    kind: int = COMPUTE
    instance: int = -1  # a place in `Gpu.instances`


@dataclass
class Instance:
    slices: int
    sms: int
    memory_bytes: int
    used_bytes: int = 0


@dataclass
class Gpu:
    """An idle H100 SXM without links, unless told otherwise."""

    name: str = "NVIDIA H100 80GB HBM3"  # surrogate escapes give bytes that are not UTF-8
    uuid: str = ""
    bus: int = 0
    minor: int = 0
    cc_major: int = 9
    cc_minor: int = 0
    cores: int = 16896
    memory_bytes: int | None = 80 * GIB
    memory_used_bytes: int = 0
    busy_pct: int | None = 0
    memory_busy_pct: int = 0
    gpm: bool = True
    sm_active_pct: float | None = 0
    sm_occupancy_pct: float | None = 0
    tensor_pct: float | None = 0
    fp64_pct: float | None = 0
    fp32_pct: float | None = 0
    memory_bandwidth_pct: float | None = 0
    power_w: float = 70
    power_limit_w: float = 700
    energy_j: float | None = 1e6
    temperature_c: int = 33
    sm_clock_mhz: int = 345
    max_sm_clock_mhz: int = 1980
    memory_clock_mhz: int = 2619
    throttle_bits: int = 1
    fan_pct: int | None = None
    encoder_pct: int | None = 0
    decoder_pct: int | None = 0
    pcie_tx_bytes_per_s: float | None = 0
    pcie_rx_bytes_per_s: float | None = 0
    pcie_generation: int = 5
    pcie_max_generation: int = 5
    pcie_width: int = 16
    pcie_max_width: int = 16
    pcie_replays: int = 0
    c2c_tx_bytes_per_s: float | None = None
    c2c_rx_bytes_per_s: float | None = None
    ecc_corrected: int | None = 0
    ecc_uncorrected: int | None = 0
    rows_remapped: int | None = 0
    remap_pending: int | None = 0
    remap_failed: int | None = 0
    mig: bool | None = False
    fabric_state: int = 0  # 0 unsupported, 1 not started, 2 in progress, 3 done
    fabric_status: int = 0
    fabric_health: int = 0xAA  # the mask of nvml.h; this one answers "no" to each of four faults
    bandwidth_mode: int = 0  # 0 full, 1 off, 3 half; 5 + 8 * n for n links
    link_count: int | None = None  # field 91; `machine` fills it in
    link_speed_mbps: int = 26562
    link_version: int = 6
    payload_fields: bool = True  # 138 and 139
    raw_fields: bool = True  # 140 and 141
    port_fields: bool = False  # 202 and 204
    echo_total: bool = False  # every link answers with the GPU's total
    total_only: bool = False  # only the scope of all links answers
    counter_bits: int = 64
    error_counters: int = BY_HOPPER_FIELDS
    other_error_field: int = 208  # the field in which Blackwell counts a link's "other" errors
    recovery_action: int | None = 0  # field 230: 1 reset, 2 reboot, 3 drain peers, and so on
    memory_temperature_c: int | None = 40
    unrepairable_memory: bool = False
    sram_threshold_exceeded: bool = False
    tpc_repair_pending: bool = False
    inforom_status: int = 0  # 14 if it is corrupt
    power_status: int = 0
    p2p_status: int = 0  # over NVLink; 5 is "not supported"
    only_instances_answer: bool = False  # for its memory, as in a container with a MIG instance
    status: int = 0  # what every call on it returns
    hangs: bool = False  # its calls block for as long as this is set
    links: list = field(default_factory=list)
    users: list = field(default_factory=list)
    instances: list = field(default_factory=list)
    xids: list = field(default_factory=list)  # append one to raise it

    @property
    def pci(self):
        return f"0000:{self.bus:02x}:00.0"

    def work(self, *pids, sm_active_pct=90, link_bytes_per_s=0):
        """Busy for some processes, with so much payload each way on every link."""
        self.users = [User(pid, busy_pct=99 // len(pids)) for pid in pids]
        self.busy_pct, self.memory_busy_pct, self.memory_used_bytes = 100, 40, 4 * GIB * len(pids)
        self.sm_active_pct, self.sm_occupancy_pct = sm_active_pct, sm_active_pct / 2
        self.power_w, self.sm_clock_mhz, self.throttle_bits = (
            self.power_limit_w * 0.8,
            self.max_sm_clock_mhz,
            0,
        )
        for link in self.links:
            link.tx_bytes_per_s = link.rx_bytes_per_s = link_bytes_per_s


@dataclass
class Machine:
    gpus: list
    driver: str = "580.65.06"
    init_status: int = 0
    init_s: float = 0  # how long the driver takes to start
    process_entry_bytes: int = 24
    xids_reach_every_set: bool = False  # an event set also gets the Xids of GPUs that it did not ask for
    old_driver: bool = False  # it lacks the functions that came after driver 470
    hidden: int = 0  # further GPUs that the kernel has and a cgroup hides
    unlisted: int = 0  # further GPUs that we may open, but that failed to start
    driverless: int = 0  # further GPUs on the PCI bus that no driver has taken


_BEFORE_HOPPER = {"gpm": False, "error_counters": BY_CALL, "pcie_generation": 4, "pcie_max_generation": 4}
_A100 = _BEFORE_HOPPER | {
    "name": "NVIDIA A100-SXM4-80GB", "cc_major": 8, "cores": 6912, "power_limit_w": 400,
    "max_sm_clock_mhz": 1410, "memory_clock_mhz": 1593, "link_speed_mbps": 25000, "link_version": 4,
}  # fmt: skip
_V100 = _A100 | {
    "name": "Tesla V100-SXM2-32GB", "cc_major": 7, "cores": 5120, "memory_bytes": 32 * GIB, "mig": None,
    "link_speed_mbps": 25781, "link_version": 2, "payload_fields": False, "raw_fields": False,
}  # fmt: skip
_A6000 = _A100 | {
    "name": "NVIDIA RTX A6000", "cc_minor": 6, "cores": 10752, "memory_bytes": 48 * GIB, "mig": None,
    "fan_pct": 30, "link_speed_mbps": 14062, "link_version": 5,
}  # fmt: skip
_RTX3090 = _A6000 | {
    "name": "NVIDIA GeForce RTX 3090", "cores": 10496, "memory_bytes": 24 * GIB, "payload_fields": False,
    "ecc_corrected": None, "ecc_uncorrected": None, "rows_remapped": None,
}  # fmt: skip
_B200 = {
    "name": "NVIDIA B200", "cc_major": 10, "cores": 18944, "memory_bytes": 180 * GIB, "power_limit_w": 1000,
    "link_speed_mbps": 53125, "link_version": 7, "payload_fields": False, "raw_fields": False,
    "port_fields": True, "error_counters": BY_BLACKWELL_FIELDS, "fabric_state": 3,
}  # fmt: skip
_GB200 = _B200 | {"name": "NVIDIA GB200", "c2c_tx_bytes_per_s": 0, "c2c_rx_bytes_per_s": 0, "pcie_width": 1}
_GH200 = {"name": "NVIDIA GH200 120GB", "c2c_tx_bytes_per_s": 0, "c2c_rx_bytes_per_s": 0, "pcie_width": 1}
_GB10 = {
    "name": "NVIDIA GB10",
    "cc_major": 12,
    "cc_minor": 1,
    "cores": 6144,
    "memory_bytes": None,
    "gpm": False,
}
# The hybrid cube mesh: each GPU's six links, by the GPU that they lead to.
_DGX1 = ("123344", "022355", "011336", "001227", "005677", "114667", "245577", "344566")


def _bus(index):
    return 0x18 + 0x0E * index


def _machine(wiring, **model):
    """`wiring` has for each GPU what each link leads to: a GPU's index, "s" for a switch, "-" for nothing."""

    def link(peer):
        return (
            Link()
            if peer == "-"
            else Link(ACTIVE, TO_SWITCH)
            if peer == "s"
            else Link(ACTIVE, TO_GPU, _bus(int(peer)))
        )

    gpus = [
        Gpu(**model, bus=_bus(n), minor=n, links=list(map(link, peers))) for n, peers in enumerate(wiring)
    ]
    for index, gpu in enumerate(gpus):
        gpu.uuid = f"GPU-{index + 1:08x}-5a5a-5a5a-5a5a-5a5a5a5a5a5a"
        gpu.link_count = len(gpu.links)
    return Machine(gpus)


def _all_to_all(gpus, links_each):
    return ["".join(str(peer) * links_each for peer in range(gpus) if peer != own) for own in range(gpus)]


MACHINES = {
    "h100x1": lambda: _machine([""]),
    "dgx-h100": lambda: _machine(["s" * 18] * 8, fabric_state=3),
    "h100x16": lambda: _machine(["s" * 18] * 16, fabric_state=3),
    "h800": lambda: _machine(["s" * 8 + "-" * 10] * 8, name="NVIDIA H800", fabric_state=3),
    "h100-pcie-bridged": lambda: _machine(["1111--" * 3, "0000--" * 3], name="NVIDIA H100 PCIe", cores=14592),
    "dgx-a100": lambda: _machine(["s" * 12] * 8, **_A100),
    "a100x4": lambda: _machine(_all_to_all(4, 4), **_A100),
    "a100-pcie-no-bridge": lambda: _machine(["-" * 12] * 2, **_A100 | {"name": "NVIDIA A100-PCIE-40GB"}),
    "dgx1-v100": lambda: _machine(_DGX1, **_V100),
    "gh200x4": lambda: _machine(_all_to_all(4, 6), **_GH200),
    "b200": lambda: _machine(["s" * 18] * 8, **_B200),
    "gb200": lambda: _machine(["s" * 18] * 4, **_GB200),
    "a6000-pair-plus-one": lambda: _machine(["1111", "0000", "----"], **_A6000),
    "rtx3090-pair": lambda: _machine(["1111", "0000"], **_RTX3090),
    "gb10": lambda: _machine([""], **_GB10),
    "no-gpu": lambda: _machine([]),
}


def machine(name):
    """A fresh, idle machine."""
    return MACHINES[name]()


def planted_rates(gpu, link):
    """Payload sent and received, different for every link and direction, and within any link's capacity."""
    return 1e9 + 0.5e9 * link + 0.1e9 * gpu, 0.5e9 + 0.25e9 * link + 0.05e9 * gpu


def with_traffic(machine):
    """Every link carries its `planted_rates`."""
    for index, gpu in enumerate(machine.gpus):
        for number, link in enumerate(gpu.links):
            link.tx_bytes_per_s, link.rx_bytes_per_s = planted_rates(index, number)
    return machine
