"""Runs every rule."""

from collections.abc import Iterable, Sequence

from nvtop_py.analysis.cluster import Cluster
from nvtop_py.findings import gpus, links, nodes, ranks
from nvtop_py.findings.rule import Finding, Rule, mildness

# Among findings of one severity, those of an earlier rule come first.
RULES: tuple[Rule, ...] = (*nodes.RULES, *links.RULES, *gpus.RULES, *ranks.RULES)


def judge(cluster: Cluster, rules: Iterable[Rule] = RULES) -> list[Finding]:
    """What holds now, worst first."""
    return ranked([(rule, finding) for rule in rules for finding in rule.check(cluster)])


def ranked(found: Sequence[tuple[Rule, Finding]]) -> list[Finding]:
    """Worst first, without the findings that another one explains."""
    explained = {(symptom, finding.job) for rule, finding in found for symptom in rule.explains}
    findings = [finding for _, finding in found if (finding.id, finding.job) not in explained]
    return sorted(findings, key=mildness)


def too_early(cluster: Cluster, rules: Iterable[Rule] = RULES) -> list[str]:
    """The ids of the rules that have not watched for long enough to judge."""
    watched_s = max((node.watched_s for node in cluster.nodes.values()), default=0.0)
    return sorted({rule.id for rule in rules if rule.needs_s > watched_s})
