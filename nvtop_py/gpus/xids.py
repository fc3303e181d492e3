"""What the driver's Xid errors and other faults mean, and how much each matters."""

from nvtop_py.core.finding import Severity
from nvtop_py.core.snapshot import Node
from nvtop_py.model.messages import Event

_DEBUG = "The GPU needs nothing. For a fault in a kernel, run the program under compute-sanitizer."
_RESTART = "Start the program again. The GPU needs no reset, unless this comes back with other programs."
KEEP_WATCHING = "The GPU can go on working. If this keeps coming, have it tested (dcgmi diag -r 3)."
_RESET = "Drain the node and reset the GPU (nvidia-smi -r); if it comes back, have the GPU replaced."
DISTRUST_RESULTS = f"Results may be wrong. {_RESET}"
RESET_LATER = "Reset the GPU when it is next free (nvidia-smi -r), and see dmesg."
_REBOOT = "Drain the node and reboot it."
_READ_LOG = "Read the Xid's line in dmesg, and look it up in NVIDIA's Xid catalogue."
_LINK = "The Xid's line in dmesg names the link. If it says Fatal, drain the node and reset the GPUs."

# The meanings follow nverror.h of NVIDIA's kernel modules, and the advice the immediate action in NVIDIA's
# Xid catalogue. What a program's own bug causes is only `info`: the GPU is fine afterwards.
XIDS: dict[int, tuple[Severity, str, str]] = {
    8: ("warning", "the GPU stopped working on a program", _RESTART),
    13: ("info", "a kernel raised an exception, such as an access out of range", _DEBUG),
    31: ("info", "a kernel touched memory that is not mapped", _DEBUG),
    32: ("warning", "a corrupt stream of commands, often from a bad PCIe link", _RESTART),
    43: ("info", "a program was stopped after its own fault", _DEBUG),
    45: ("info", "a program was killed while its work ran", _DEBUG),
    46: ("critical", "the GPU has stopped processing", _RESET),
    48: ("critical", "an uncorrectable memory error", DISTRUST_RESULTS),
    54: ("critical", "the board's auxiliary power is not connected", "Check the GPU's power cables."),
    62: ("critical", "an internal controller has halted", _RESET),
    63: ("info", "a memory row or page was marked for repair", KEEP_WATCHING),
    64: ("critical", "a memory row or page could not be repaired", DISTRUST_RESULTS),
    74: ("critical", "an NVLink error", _RESET),
    79: ("critical", "the GPU has fallen off the bus", _REBOOT),
    92: ("warning", "a high rate of corrected memory errors", KEEP_WATCHING),
    94: ("warning", "an uncorrectable memory error, contained to one program", _RESTART),
    95: ("critical", "an uncorrectable memory error that was not contained", DISTRUST_RESULTS),
    109: ("warning", "switching between programs timed out", _RESET),
    110: ("critical", "a security fault", _RESET),
    119: ("critical", "the GPU's firmware does not answer", _RESET),
    120: ("critical", "an error in the GPU's firmware", _RESET),
    121: ("info", "corrected errors on the chip-to-chip link", KEEP_WATCHING),
    136: ("critical", "an NVLink failed to train", _RESET),
    137: ("info", "a kernel made a forbidden access to another GPU's memory", _DEBUG),
    140: ("critical", "an uncorrectable memory error that the driver could not handle", DISTRUST_RESULTS),
    143: ("critical", "the GPU failed to start", _RESET),
    # NVLink 5 has one Xid for each unit. Only the log says whether the error was fatal.
    **{
        code: ("warning", f"an NVLink error in the {unit} unit", _LINK)
        for code, unit in enumerate(("SAW", "RLW", "TLW", "TREX", "NVLPW", "NETIR", "MSE"), 144)
    },
    154: ("warning", "the driver asks for a recovery action", "Its line in dmesg names the action."),
    155: ("critical", "an NVLink error that the driver's software raised", _RESET),
    156: ("warning", "a faulty part of the chip was retired", RESET_LATER),
    158: ("critical", "a fatal timeout in the GPU", _RESET),
    171: ("critical", "an uncorrectable error in the GPU's DRAM", DISTRUST_RESULTS),
    172: ("critical", "an uncorrectable error in the GPU's SRAM", DISTRUST_RESULTS),
    173: ("critical", "the chip-to-chip link has failed", _RESET),
}
_UNLISTED: tuple[Severity, str, str] = ("warning", "see NVIDIA's Xid catalogue", _READ_LOG)

_COOL = "Check its fans, airflow and heat sink."
REPLACE = "Drain the node, and have the GPU tested (dcgmi diag -r 3) and replaced."
_FABRIC = "See nvidia-smi topo -p2p n and Fabric Manager's log. Restart Fabric Manager, or reboot."
# By the names in `GpuInfo.faults`. A fault is critical where DCGM's health watch fails the GPU for it.
DRIVER_FAULTS: dict[str, tuple[Severity, str, str]] = {
    "reset": ("critical", "that it needs a reset", _RESET),
    "reboot": ("critical", "that its node needs a reboot", _REBOOT),
    "drain peers": ("warning", "that traffic to its peers must stop", "End the jobs that use it; see dmesg."),
    "recover imex": ("warning", "that its IMEX domain needs recovery", "See nvidia-imex-ctl -N, and dmesg."),
    "unrepairable memory": ("critical", "memory that cannot be repaired", REPLACE),
    "sram errors": ("critical", "more uncorrectable SRAM errors than NVIDIA allows", REPLACE),
    "repair pending": ("warning", "a repair of the chip that waits for a reset", RESET_LATER),
    "corrupt inforom": ("warning", "a corrupt InfoROM", "Its error counts may be wrong. Tell the vendor."),
    "hot chip": ("warning", "a temperature above its operating limit", _COOL),
    "hot memory": ("warning", "a memory temperature above its operating limit", _COOL),
    "power unreadable": ("warning", "an error in place of its power", RESET_LATER),
    "no peer access": ("warning", "no peer access over NVLink, though its links are up", _FABRIC),
}


def driver_fault(name: str) -> tuple[Severity, str, str]:
    """Returns the severity, words and advice. A newer collector may name a fault that is not listed."""
    return DRIVER_FAULTS.get(name, ("warning", name, "See nvidia-smi -q, and dmesg."))


def xid_meaning(code: int | None) -> tuple[Severity, str]:
    return XIDS.get(code or 0, _UNLISTED)[:2]


def xid_advice(code: int | None) -> str:
    return XIDS.get(code or 0, _UNLISTED)[2]


def xids_of(node: Node, uuid: str) -> list[tuple[float, Event]]:
    """Returns a GPU's Xids, newest first, each with its age in seconds."""
    events = [event for event in reversed(node.events) if event.kind == "xid" and event.gpu == uuid]
    return [(max((node.wall_s or 0) - event.wall_s, 0), event) for event in events]
