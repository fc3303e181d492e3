"""The reference's table of findings is made from the rules' rows."""

import re

from nvtop_py.findings.rules import RULES
from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "reference.md"
TABLE = re.compile(r"(?<=\| Id \| Means \|\n\|---\|---\|\n)(\|.*\n)*")


def test_the_reference_lists_every_rule_with_its_help(request):
    rows = "".join(dict.fromkeys(f"| `{rule.id}` | {rule.help} |\n" for rule in RULES))
    if request.config.getoption("--update-screens"):
        PAGE.write_text(TABLE.sub(lambda _: rows, PAGE.read_text()))
    assert TABLE.search(PAGE.read_text())[0] == rows, "run this test with --update-screens"
