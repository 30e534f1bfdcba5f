"""Follows the README and the tutorials as a reader would, and compares what is printed with what they show.

A code block whose first line is a comment with a file's name is saved as that file. A `diff` block that names the file
in the same way changes it. In a `console` block, each command follows a `$`, and `...` stands for any output.
"""

import contextlib
import io
import os
import re
import shlex

import pytest

from epochwise.__main__ import main
from support.launching import ROOT, TORCHRUN, finish, run_as_main, start
from support.ranks import free_port, run_alone, run_ranks

TUTORIALS = sorted((ROOT / "docs").glob("tutorial-*.md"))
DECIMAL = r"\d+\.\d+"


def patched(text, diff):
    for hunk in re.split(r"^@@.*\n", diff, flags=re.MULTILINE):
        lines = hunk.splitlines(keepends=True)
        before, after = ("".join(line[1:] or "\n" for line in lines if line[0] != sign) for sign in "+-")
        assert text.count(before) == 1, before
        text = text.replace(before, after)
    return text


def commands_of(page, folder):
    """Writes the page's files as it goes, and yields each command's ranks, its arguments and the output shown."""
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        if named := re.match(r" ?# (\w+\.\w+)\n", block):
            file = folder / named[1]
            file.write_text(patched(file.read_text(), block[named.end() :]) if language == "diff" else block)
        elif language == "console":
            for transcript in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                command, shown = transcript.split("\n", 1)
                launcher, option, ranks, *arguments = shlex.split(command)
                if launcher != "epochwise":
                    assert (launcher, option) == ("torchrun", "--nproc_per_node")
                    yield int(ranks), arguments, shown


def assert_shows(shown, printed):
    """A decimal number may be off by one in its last digit, as machines round differently."""
    pieces = [f"({DECIMAL})".join(map(re.escape, re.split(DECIMAL, piece))) for piece in re.split(r"\.\.\.\s", shown)]
    found = re.fullmatch(".*".join(pieces), printed, re.DOTALL)
    assert found, printed
    for number, actual in zip(re.findall(DECIMAL, shown), found.groups(), strict=True):
        assert float(actual) == pytest.approx(float(number), abs=1.5 * 10 ** -len(number.split(".")[1])), printed


def as_main(folder, arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_as_main(folder, arguments)
    return output.getvalue()


def printed_by(ranks, folder, arguments):
    """Rank 0 comes last, as it prints the result after what the others log."""
    return "".join(reversed(run_ranks(ranks, as_main, folder, arguments, group=False)))


@pytest.mark.parametrize("page", [ROOT / "README.md", *TUTORIALS], ids=lambda page: page.stem)
def test_a_page_shows_what_its_scripts_print(tmp_path, page):
    runs = 0
    for ranks, arguments, shown in commands_of(page, tmp_path):
        assert_shows(shown, printed_by(ranks, tmp_path, arguments))
        runs += 1
    assert runs == page.read_text().count("$ torchrun") > 1


@pytest.mark.slow
@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "docs/tutorial-bundle.md"], ids=lambda page: page.stem)
def test_the_last_command_of_a_page_runs_under_torchrun(tmp_path, page):
    *_, (ranks, arguments, shown) = commands_of(page, tmp_path)
    job = start(*TORCHRUN, "--master_port", free_port(), "--nproc_per_node", ranks, *arguments, cwd=tmp_path)
    assert_shows("...\n" + shown.replace("\n", "\n...\n"), finish(job))  # torchrun's messages may come anywhere.


def verified(folder, arguments):
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as ending:
        main(arguments)
    assert ending.value.code == 0, output.getvalue()
    return output.getvalue()


@pytest.mark.slow
def test_the_readme_shows_what_verify_says_of_its_script(tmp_path):
    list(commands_of(ROOT / "README.md", tmp_path))
    command, shown = re.search(
        r"\$ epochwise (.*?)\n\.\.\.\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
    ).groups()
    printed = run_alone(verified, tmp_path, command.split())
    assert re.sub(r"\(.*\)", "", printed) == re.sub(r"\(.*\)", "", shown)  # Machines round differently.


@pytest.mark.slow
def test_the_drift_between_ranks_starts_at_the_size_of_rounding(tmp_path):
    printed = printed_by(2, tmp_path, [str(ROOT / "docs/drift.py"), "10"])
    drift = {dtype: float(value) for dtype, value in re.findall(r"(float\d+) step 10: ranks (\S+),", printed)}
    assert drift["float64"] < 1e-7 and drift["float64"] < drift["float32"]
