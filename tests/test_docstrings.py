"""The examples in the public names' docstrings run, and no class name is used twice."""

import ast
import doctest
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

import secure_fed

PACKAGE = Path(secure_fed.__file__).parent
SOURCES = sorted({*PACKAGE.glob("*.py"), *(p for f in PACKAGE.glob("*/") for p in f.rglob("*.py"))})
WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in SOURCES
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_run(module):
    failed, attempted = doctest.testmod(import_module(module))
    assert (failed, attempted > 0) == (0, True)


def test_no_class_name_is_used_twice():
    assert any(path.match("protocols/wire.py") for path in SOURCES)
    nodes = (node for path in SOURCES for node in ast.parse(path.read_text()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
