"""Reads and judges the driver's lines in dmesg, journalctl or syslog."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nvtop_py.core.finding import SEVERITIES, Finding
from nvtop_py.core.grouping import grouped
from nvtop_py.core.wording import plural
from nvtop_py.gpus.xids import xid_advice, xid_meaning
from nvtop_py.triage.explain.pasted import Paste, incomplete_rows, of_host

_PCI = r"(?:PCI:)?(?P<pci>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})"
_XID = re.compile(rf"(?i)\b(?P<switch>S)?Xid \({_PCI}[^)]{{0,40}}\): ?(?P<code>\d{{1,6}})\b.{{0,200}}")
_UUID = re.compile(rf"(?i)GPU at {_PCI}: (?P<uuid>GPU-[\w-]+)")
_LOST = re.compile(rf"(?i)GPU (?:at )?{_PCI}\.\d:? (?:GPU )?(has fallen off the bus|RmInitAdapter failed).*")
_KERNEL_LINE = re.compile(r"\[ *\d{1,8}\.\d+\] |kernel: |NVRM: |Linux version \d")
_FALLEN_OFF_THE_BUS = 79


class KernelError(NamedTuple):
    host: str | None
    pci: str
    uuid: str | None
    code: int | None  # of its Xid; None for a GPU that was lost without one
    text: str
    from_switch: bool = False  # an SXid, of an NVSwitch


class KernelLog:
    """A paste is from the kernel's log, with errors or without."""


def kernel_errors(paste: Paste) -> Iterator[KernelError | KernelLog | str]:
    """Yields the errors, and a note on cut lines. Before a GPU's first Xid, the driver logs its UUID."""
    unread = []
    uuids: dict[str, str] = {}
    for number, line in paste.numbered():
        if "xid" not in line.lower() and "GPU " not in line:
            continue
        if gpu := _UUID.search(line):
            uuids[gpu["pci"].lower()] = gpu["uuid"]
        elif error := _XID.search(line) or _LOST.search(line):
            pci, code = error["pci"].lower(), int(error["code"]) if error.re is _XID else None
            from_switch = error.re is _XID and bool(error["switch"])
            yield KernelError(paste.host, pci, uuids.get(pci), code, error[0], from_switch)
        elif "NVRM: Xid" in line:
            unread.append(number)
    yield from incomplete_rows(paste, unread)
    if not unread and any(map(_KERNEL_LINE.match, paste.lines)):
        yield KernelLog()


def kernel_findings(errors: Sequence[KernelError], uuids: dict[int, str]) -> Iterator[Finding]:
    """Yields a finding for each GPU of a node. The log has only addresses, so `uuids` may add the indices."""
    by_address = grouped((error.pci, error) for error in errors if not error.from_switch)
    for pci, own in sorted(by_address.items()):
        logged_uuids = {error.uuid for error in own}
        gpus = tuple(index for index, uuid in uuids.items() if uuid in logged_uuids)[:1]
        name = f"GPU {gpus[0]}" if gpus else f"The GPU at {pci}"
        counts, last = Counter(error.code for error in own), {error.code: error.text for error in own}
        meanings = {code: xid_meaning(code) for code in last if code is not None}
        # NVLink 5 has one Xid for fatal errors and others, and only this log tells them apart.
        for code in {error.code for error in own if error.code and " Fatal " in error.text}:
            meanings[code] = "critical", meanings[code][1]
        evidence = [f"Xid {code} ({meaning})" for code, (_, meaning) in meanings.items()]
        evidence += [f"Last of {plural(counts[code], 'line')}: {text}" for code, text in last.items()]
        if not gpus:
            evidence.append("'nvidia-smi --query-gpu=index,pci.bus_id --format=csv' gives its index.")
        if not meanings or (None in last and _FALLEN_OFF_THE_BUS not in last):
            what = "has fallen off the bus" if "fallen" in last[None] else "failed to start"
            advice = xid_advice(_FALLEN_OFF_THE_BUS)
            yield Finding("gpu-lost", "critical", f"{name} {what}.", "\n".join(evidence), advice, gpus=gpus)
        else:
            code, (severity, meaning) = min(meanings.items(), key=lambda item: SEVERITIES.index(item[1][0]))
            summary = f"{name} reports Xid {code} ({meaning})."
            yield Finding("gpu-errors", severity, summary, "\n".join(evidence), xid_advice(code), gpus=gpus)


def kernel_questions(errors: Sequence[KernelError], host: str | None) -> Iterator[str]:
    for text in {(error.pci, error.code): error.text for error in errors if error.from_switch}.values():
        yield (
            f"An NVSwitch{of_host(host)} logged '{text}'. Errors of switches are not judged here; "
            "'nvtop-py status --check' shows whether the fabric and its links are up."
        )
    if any(not error.from_switch for error in errors):
        yield "An Xid may be from before a reset; 'nvtop-py status --check' shows how the GPU is now."
