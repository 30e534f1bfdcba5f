"""The `epochwise` command. Its `cache` actions are safe to run while a job uses that cache."""

import argparse
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from epochwise import checkpoint_command
from epochwise.cache.shared import SharedCache, handle_of
from epochwise.cache.store.handle import FORMAT
from epochwise.watch.profile.command import add_profile
from epochwise.watch.verify.command import add_verify


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    options.run(options)


def _cache(options: argparse.Namespace) -> None:
    if not (options.directory.expanduser() / f"epochwise-format-{FORMAT}").is_dir():
        sys.exit(f"error: {options.directory} holds no cache. Give the folder that SharedCache got as directory=.")
    try:
        with SharedCache(directory=options.directory) as cache:
            before = cache.stats()
            if options.action == "clear":
                cache.clear()
            elif options.action == "prune":
                handle_of(cache).data().prune(time.time() - options.unused_days * 86400)
            after = cache.stats()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    if options.action != "info":
        print("removed", _amount(*(max(before[name] - after[name], 0) for name in ("entries", "bytes"))))
    print(f"{options.directory} holds {_amount(after['entries'], after['bytes'])}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("epochwise", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    add_verify(commands.add_parser("verify", help="check that a script repeats, scales and resumes"))
    add_profile(commands.add_parser("profile", help="show what a script's steps wait for"))
    checkpoint = commands.add_parser("checkpoint", help="look into a checkpoint folder")
    checkpoint.set_defaults(run=checkpoint_command.run)
    checkpoint_command.add_actions(checkpoint)
    cache = commands.add_parser("cache", help="look after a cache on disk")
    cache.set_defaults(run=_cache)
    actions = cache.add_subparsers(dest="action", required=True)
    helps = {"info": "show its size", "prune": "remove entries that are no longer used", "clear": "remove all entries"}
    for name, text in helps.items():
        action = actions.add_parser(name, help=text)
        action.add_argument("directory", type=Path)
        if name == "prune":
            action.add_argument("--unused-days", type=_days, required=True, metavar="N")
    return parser


def _days(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number of days from 0 up, got {text!r}")


def _amount(entries: int, size: int) -> str:
    return f"{entries:,} entries, {size / 1e6:,.1f} MB"


if __name__ == "__main__":
    main()
