"""The command line. A command's module is imported only when it runs, so that `--help` answers at once."""

import argparse
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from finetune.cluster.launcher import launch
from finetune.errors import UserError

ON_ALL_RANKS = {"train", "plan"}  # under a launcher, the other commands run on rank 0 alone


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def _commands() -> dict[str, _Parser]:
    commands: dict[str, _Parser] = {}

    def command(name: str, purpose: str, *, recipe: bool = False, json: bool = False) -> _Parser:
        parser = commands[name] = _Parser(prog=f"finetune {name}", description=purpose)
        if recipe:
            parser.add_argument("recipe", nargs="*", metavar="RECIPE | KEY=VALUE", help="a YAML file, and overrides")
        if json:
            parser.add_argument("--json", action="store_true", help="print only JSON")
        return parser

    command("train", "train an adapter; run again, it resumes", recipe=True)
    plan = command("plan", "show who would hold what, without loading weights", recipe=True, json=True)
    plan.add_argument(
        "--hosts", metavar="192GB,64GB", help="plan for Macs with this RAM; RAM:USABLE states the usable part"
    )
    command("data", "check every row, and show what will be trained", recipe=True, json=True)
    cache = command("cache", "list the caches on this host")
    cache.add_argument("--clear", action="store_true", help="delete them")
    return commands


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    commands = _commands()
    listing = "\n".join(f"  {name:10}{parser.description}" for name, parser in commands.items())
    top = _Parser(
        prog="finetune",
        description="LoRA fine-tuning on one host or many.",
        epilog=f"commands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("command", choices=commands, metavar="COMMAND")
    first = launch().rank == 0
    if not first and (not ON_ALL_RANKS.intersection(words[:1]) or {"-h", "--help"}.intersection(words)):
        return 0
    try:
        name = top.parse_args(words[:1]).command
        args = commands[name].parse_intermixed_args(words[1:])
        return import_module(f"finetune.commands.{name}").run(args) or 0
    except UserError as error:
        if not first:
            time.sleep(5)  # if rank 0 has the same error, it speaks, and the launcher ends this rank
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
