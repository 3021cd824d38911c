"""What keeps the source easy to follow. `lint-imports` checks the direction of imports."""

import ast
import re
from collections import Counter

from support.packages import ROOT

PACKAGE = ROOT / "src" / "skyrl_verifiers"
CLASSES = [
    node
    for path in PACKAGE.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text()))
    if isinstance(node, ast.ClassDef)
]


def test_no_class_name_is_used_twice():
    assert [name for name, uses in Counter(node.name for node in CLASSES).items() if uses > 1] == []


def test_no_chain_of_our_classes_is_longer_than_three():
    bases = {node.name: [base.id for base in node.bases if isinstance(base, ast.Name)] for node in CLASSES}

    def length(name):
        return 1 + max(map(length, bases[name]), default=0) if name in bases else 0

    assert max(map(length, bases)) == 3


def test_the_way_to_a_gradient_names_at_most_twenty_files_and_they_exist():
    way = (ROOT / "docs/architecture.md").read_text().partition("## From a task to a gradient")[2].partition("\n## ")[0]
    files = set(re.findall(r"`([\w/]+\.py)`", way))
    assert 0 < len(files) <= 20
    assert [file for file in files if not (PACKAGE / file).is_file()] == []
