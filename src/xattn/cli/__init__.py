"""The `xattn` command. Each subcommand is a module with `add_parser` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from xattn import __version__
from xattn._backends.loading import UnavailableError
from xattn._text import one_line
from xattn.cli import check, cost
from xattn.cli._console import UsageError

__all__ = ["main"]

COMMANDS = (check, cost)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `xattn` with these arguments. Returns 0 for success, 1 for failure and 2 for misuse."""
    parser = _Parser(prog="xattn", description="Check attention code, and count what it costs.")
    parser.add_argument("--version", action="version", version=f"xattn {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.add_parser(subparsers).set_defaults(run=command.run)
    try:
        args = parser.parse_args(argv)
        status: int = args.run(args)
        sys.stdout.flush()
    except (UsageError, UnavailableError) as error:
        print(f"xattn: error: {one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as in `xattn check | head`: keep Python's last flush quiet.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
