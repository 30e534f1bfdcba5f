"""Fails if code outside `watch/` looks at frames, bytecode, the garbage collector or the text of an error."""

import ast
import re
import sys
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "src/epochwise"
# A cache key is a hash of the user's code, which is no guess. `utils/code.py` lists what a function refers to.
# `formats/old_seeds.py` repeats what an old release did, so that its checkpoints open.
EXEMPT = ("watch/", "cache/keys/", "utils/code.py", "formats/old_seeds.py")

MODULES = {"dis", "gc", "opcode"}
NAMES = re.compile(
    r"_getframe|_current_frames|currentframe|getouterframes|setprofile|settrace|getrefcount|getsource\w*"
    r"|(walk|extract|format)_stack|(walk|extract)_tb|__code__|co_[a-z]+|[cg][ri]_(frame|code|running)"
    r"|f_(back|code|globals|lasti|lineno|locals)|tb_(frame|lasti|next)"
)
LOOKS_AT_NOTHING = "from gc import freeze"
CALLS = {"inspect.stack", "inspect.trace"}


def error_names(tree):
    """The variables that hold an exception."""
    caught = {node.name for node in ast.walk(tree) if isinstance(node, ast.ExceptHandler)}
    typed = (node for node in ast.walk(tree) if isinstance(node, ast.arg) and node.annotation)
    return caught | {node.arg for node in typed if re.search("Error|Exception", ast.unparse(node.annotation))}


def takes_text(node, errors):
    """Whether it turns an error into a value that code can examine. Putting one into a message is no such thing."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("str", "repr"):
        return any(ast.unparse(each) in errors for each in node.args)
    if isinstance(node, ast.Compare):
        return any(
            isinstance(each, ast.FormattedValue) and ast.unparse(each.value) in errors for each in ast.walk(node)
        )
    return isinstance(node, ast.Attribute) and node.attr in ("args", "msg") and ast.unparse(node.value) in errors


def findings(source):
    """The line and the text of each piece of code that breaks the rule."""
    tree = ast.parse(source)
    errors = error_names(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None), *(each.name for each in node.names)]
            is_banned = any(name in MODULES or NAMES.fullmatch(name or "") for name in names)
        elif isinstance(node, ast.Constant):  # as in `getattr(function, "__code__")`
            is_banned = isinstance(node.value, str) and NAMES.fullmatch(node.value)
        elif isinstance(node, ast.Attribute) and (NAMES.fullmatch(node.attr) or ast.unparse(node) in CALLS):
            is_banned = True
        else:
            is_banned = takes_text(node, errors)
        if is_banned and ast.unparse(node) != LOOKS_AT_NOTHING:
            yield node.lineno, ast.unparse(node)


if __name__ == "__main__":
    paths = [path for path in PACKAGE.rglob("*.py") if not path.relative_to(PACKAGE).as_posix().startswith(EXEMPT)]
    found = [f"{path}:{line}: {text}" for path in sorted(paths) for line, text in findings(path.read_text())]
    sys.exit("\n".join([*found, "Only an observer in watch/ may do that."]) if found else 0)
