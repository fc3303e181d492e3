"""The table of rules, and the order of their findings."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from nvtop_py.budget import launcher
from nvtop_py.core.finding import Finding, Hardware, Rule, severity_order
from nvtop_py.core.settings import finding_settings
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.gpus import faults as gpu_faults
from nvtop_py.gpus import low_use as gpu_use
from nvtop_py.jobs import budget_rules
from nvtop_py.jobs import rules as jobs
from nvtop_py.links import fabric
from nvtop_py.links import rules as links
from nvtop_py.model.ranks import base_job
from nvtop_py.nodes import rules as nodes
from nvtop_py.pace import rules as pace
from nvtop_py.stacks import starved_gpus


def _of(hardware: Hardware, *rules: Rule) -> list[Rule]:
    return [rule._replace(hardware=hardware) for rule in rules]


# Among findings of one severity, those of an earlier rule come first.
RULES: tuple[Rule, ...] = (
    *nodes.RULES,
    *_of("link", *fabric.RULES, *links.RULES),
    *_of("gpu", *gpu_faults.RULES, *gpu_use.RULES),
    *jobs.RULES,
    launcher.RULE,
    *budget_rules.RULES,
    *pace.RULES,
    *_of("gpu", *starved_gpus.RULES),
)
RULE_BY_ID = {rule.id: rule for rule in RULES}
_SYMPTOMS = {(rule.id, symptom) for rule in RULES for symptom in rule.explains}


def ranked(found: Sequence[tuple[Rule, Finding]]) -> list[Finding]:
    """Sorts the worst first, and leaves out the findings that are muted or that another one explains."""
    found = [(rule, finding) for rule, finding in found if finding.id not in finding_settings().muted]
    explained = {(symptom, _job_of(finding)) for rule, finding in found for symptom in rule.explains}
    findings = [
        structs.replace(finding, hardware=rule.hardware)
        for rule, finding in found
        if (finding.id, _job_of(finding)) not in explained
    ]
    return sorted(findings, key=severity_order)


def explains(finding: Finding, symptom: Finding) -> bool:
    return (finding.id, symptom.id) in _SYMPTOMS and _job_of(finding) == _job_of(symptom)


def _job_of(finding: Finding) -> str | None:
    """A stall in a job's MPI or in its NCCL explains the symptoms of both."""
    return finding.job and base_job(finding.job)


def too_early(snapshot: Snapshot, rules: Iterable[Rule] = RULES) -> list[str]:
    """Lists the rules that have not watched for long enough to judge the hardware that is there."""
    watched_s = snapshot.watched_s.max(initial=0)
    return sorted({rule.id for rule in rules if rule.needs_s > watched_s and _has_hardware(snapshot, rule)})


def _has_hardware(snapshot: Snapshot, rule: Rule) -> bool:
    layouts = (node.gpus.layout for node in snapshot.ordered)
    if rule.hardware == "link":
        return any(layout.starting or any(gpu.links for gpu in layout.gpus) for layout in layouts)
    if rule.hardware == "gpu":
        return any(layout.starting or layout.gpus for layout in layouts)
    return True
