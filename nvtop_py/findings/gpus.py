"""The rules about GPUs."""

from nvtop_py.findings import gpu_faults, gpu_use
from nvtop_py.findings.rule import Rule

RULES: tuple[Rule, ...] = (
    Rule("gpu-lost", "node", 0, gpu_faults.gpu_lost),
    Rule("gpu-errors", "node", 0, gpu_faults.gpu_errors),
    Rule("gpu-throttled", "node", 0, gpu_faults.gpu_throttled),
    Rule("pcie-degraded", "node", 0, gpu_faults.pcie_degraded),
    Rule("gpu-underfilled", "job", gpu_use.UNDERFILLED_FOR_S, gpu_use.gpu_underfilled),
    Rule("gpu-held-idle", "job", gpu_use.IDLE_FOR_S, gpu_use.gpu_held_idle),
)
