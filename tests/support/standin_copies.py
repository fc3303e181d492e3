"""A libcuda.so.1 and an nvidia-smi beside the stand-in NVML, for `bench gpu`."""

import os
import subprocess
import sys

from tests.support.paths import SUPPORT
from tests.support.standin_machines import ACTIVE, TO_SWITCH

SOURCE = SUPPORT / "standin_libcuda" / "copies.c"

# It sums the ledger that libcuda keeps, so it shares no code or state with NVML's counters.
NVIDIA_SMI = """\
import collections, os, sys
counts = collections.Counter()
for line in open(os.environ["CUDA_STANDIN_LEDGER"]):
    gpu, link, tx, rx = map(int, line.split())
    counts.update({(gpu, link, "Tx"): tx, (gpu, link, "Rx"): rx})
for gpu, (name, uuid, links) in enumerate(GPUS):
    print(f"GPU {gpu}: {name} (UUID: {uuid})")
    for link, way in ((link, way) for link in links for way in ("Tx", "Rx")):
        kind = {"d": "Data", "r": "Raw"}[sys.argv[3]]
        print(f"\\t Link {link}: {kind} {way}: {5000 + counts[gpu, link, way] // 1024} KiB")
"""


def build_libcuda(folder):
    flags = ["-O2", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *flags, SOURCE, "-ldl", "-o", folder / "libcuda.so.1"], check=True)
    return folder


def _links_towards(gpu, peer):
    reaching = (
        link.state == ACTIVE and (link.peer_type == TO_SWITCH or link.peer_bus == peer.bus)
        for link in gpu.links
    )
    return [number for number, reaches in enumerate(reaching) if reaches and gpu is not peer]


def copying_environment(
    driver,
    library,
    *,
    init_status=0,
    peer_access=True,
    corrupts=False,
    counted_share=1,
    hidden=(),
    bytes_per_s=2e9,
):
    """CUDA numbers the GPUs backwards here, and does not see the `hidden` ones."""
    gpus = [(index, gpu) for index, gpu in enumerate(driver.machine.gpus) if index not in hidden][::-1]
    words = [init_status, len(gpus), int(peer_access), int(corrupts), 512, counted_share, bytes_per_s]
    for index, gpu in gpus:
        words += [index, gpu.uuid.removeprefix("GPU-").replace("-", "")]
        for _, peer in gpus:
            words += [len(links := _links_towards(gpu, peer)), *links]
    settings, ledger, smi = driver.root / "cuda", driver.root / "ledger", driver.root / "bin" / "nvidia-smi"
    settings.write_text(" ".join(map(str, words)))
    ledger.touch()
    listed = [
        (gpu.name, gpu.uuid, [number for number, link in enumerate(gpu.links) if link.state])
        for gpu in driver.machine.gpus
    ]
    smi.parent.mkdir(exist_ok=True)
    smi.write_text(f"#!{sys.executable} -S\nGPUS = {listed!r}\n{NVIDIA_SMI}")
    smi.chmod(0o755)
    return driver.environment | {
        "LD_LIBRARY_PATH": f"{library}:{driver.variables['LD_LIBRARY_PATH']}",
        "PATH": f"{smi.parent}:{os.environ['PATH']}",
        "CUDA_STANDIN": str(settings),
        "CUDA_STANDIN_LEDGER": str(ledger),
    }
