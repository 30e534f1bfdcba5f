"""Writes docs/api.md from the docstrings of the public names. `make reference` runs it."""

import inspect
import re
import sys
import textwrap
from pathlib import Path

import epochwise
from epochwise.check import CheckReport
from epochwise.loops.loader import PreparedLoader
from epochwise.loops.steps import FetchedStep

PAGE = Path(__file__).with_name("api.md")
# Users get these from a public function, and do not build them.
RETURNED = [CheckReport, FetchedStep, PreparedLoader]
PREFACE = """\
<!-- `make reference` writes this file from the docstrings. Edit those. -->
# Reference

These are all the public names, and three types that you get from them. Nothing below the top level of the package is
public. Each handler has `attach(engine)`, and serves one engine. [Concepts](concepts.md) explains the words.

In the examples, `files`, `transforms`, `loader`, `network`, `optimizer`, `loss`, `device` and `train_step` are your
own. Other names come from torch, Ignite, MONAI and Python's library."""


def public_names():
    return {name: getattr(epochwise, name) for name in sorted(epochwise.__all__, key=str.lower)}


def sections_of(thing):
    """A docstring's parts by their headings, such as "Args". The text before the first heading is under ""."""
    text, *rest = re.split(r"^(Args|Attributes|Example)s?:\n", inspect.cleandoc(thing.__doc__), flags=re.MULTILINE)
    return {"": text.strip()} | {name: textwrap.dedent(body).strip() for name, body in zip(rest[::2], rest[1::2])}


def entries_of(section):
    """The `name: meaning` entries of a section. Indented lines continue an entry."""
    return dict(line.split(": ", 1) for line in re.sub(r"\n +", " ", section).splitlines())


def parameters_of(thing):
    if thing in RETURNED or isinstance(thing, property):
        return None
    function = thing.__init__ if inspect.isclass(thing) else thing
    if inspect.ismethoddescriptor(function):  # The constructor of a built-in class has no signature to show.
        return None
    return [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]


def members_of(thing):
    """The public methods and properties that a class adds to those of its bases."""
    if not inspect.isclass(thing):
        return {}
    own = {name: getattr(each, "__func__", each) for name, each in vars(thing).items() if not name.startswith("_")}
    added = {name: each for name, each in own.items() if not any(hasattr(base, name) for base in thing.__bases__)}
    return {name: each for name, each in added.items() if isinstance(each, property) or inspect.isfunction(each)}


def spelled(parameter):
    return {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "") + parameter.name


def default_of(parameter):
    if parameter.default is parameter.empty:
        return "" if parameter.kind == parameter.VAR_KEYWORD else "required"
    return "`sys.maxsize`" if parameter.default == sys.maxsize else f"`{parameter.default!r}`".replace("'", '"')


def call_of(name, parameters):
    """Which arguments may be given by position. The table has their defaults."""
    positional = [spelled(each) for each in parameters if each.kind <= each.VAR_POSITIONAL]
    return f"`{name}({', '.join(positional + ['...'] * (len(positional) < len(parameters)))})`"


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def describe(name, thing, level):
    sections, parameters = sections_of(thing), parameters_of(thing)
    yield f"{'#' * level} {name}"
    if parameters is not None:
        yield call_of(name, parameters)
    yield sections[""]
    if parameters:
        meanings = entries_of(sections.get("Args", ""))
        if "**options" in meanings:  # These are in the table of `PipelineHandler`.
            others = inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)
            parameters = [*(each for each in parameters if each.name in meanings), others]
        names = [spelled(each) for each in parameters]
        if sorted(meanings) != sorted(names):
            raise ValueError(f"The Args of {name}'s docstring must be {names}, but are {list(meanings)}.")
        rows = [[f"`{spelled(each)}`", default_of(each), meanings[spelled(each)]] for each in parameters]
        yield table(["Argument", "Default", "Meaning"], rows)
    if "Attributes" in sections:
        rows = [[f"`{attribute}`", meaning] for attribute, meaning in entries_of(sections["Attributes"]).items()]
        yield table(["Attribute", "Meaning"], rows)
    if "Example" in sections:
        yield f"```python\n{sections['Example']}\n```"
    elif level == 2:
        raise ValueError(f"The docstring of {name} needs a section that starts with 'Example:'.")
    for member_name, member in members_of(thing).items():
        if member.__doc__:
            yield from describe(f"{name}.{member_name}", member, level + 1)


def reference():
    things = public_names() | {each.__name__: each for each in RETURNED}
    contents = ", ".join(f"[`{name}`](#{name.lower()})" for name in things)
    paragraphs = [each for name, thing in things.items() for each in describe(name, thing, 2)]
    return "\n\n".join([PREFACE, contents, *paragraphs]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference())
