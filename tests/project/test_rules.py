"""The rules for the source as a whole."""

import ast
import runpy
from collections import Counter

import pytest

from support.launching import ROOT

findings = runpy.run_path(str(ROOT / ".ci/no_guesses.py"))["findings"]


@pytest.mark.parametrize(
    "source",
    [
        "import gc",
        "from dis import get_instructions",
        "from sys import _getframe",
        "sys._getframe(1)",
        "inspect.stack()",
        "'pop' in function.__code__.co_names",
        "getattr(function, '__code__', None)",
        "def check(error: RuntimeError): return 'memory' in str(error)",
        "def check(error: RuntimeError): return 'memory' in f'{error}'",
        "try: load()\nexcept OSError as failure: text = failure.args[0]",
    ],
)
def test_the_lint_finds_a_guess(source):
    assert list(findings(source))


def test_the_lint_allows_an_error_in_a_message():
    assert not list(findings("try: load()\nexcept OSError as error: raise ValueError(f'It failed: {error}')"))


def test_no_two_classes_share_a_name():
    nodes = (node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
