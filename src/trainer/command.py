"""The `fulmen` command. Each subcommand imports what it needs, so that `--help` answers without torch."""

import argparse
import sys

from ..errors import CheckpointError, MisconfigurationException
from ..version import __version__


def main(argv: list[str] | None = None) -> int:
    """Run a subcommand, and return the exit code."""
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["run"]:  # all that follows belongs to the script
        from .compat.script import run

        return run(argv[1:])
    args = _parser().parse_args(argv)
    try:
        args.action(args)
    except (CheckpointError, MisconfigurationException, OSError) as error:
        print(f"fulmen {args.command}: {str(error).replace('weights_only=False', '--trust')}", file=sys.stderr)
        return 2
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fulmen", description="A small, fast PyTorch trainer with Lightning's API.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands.add_parser("run", help="run a script that imports Lightning, on Fulmen")

    inspect = commands.add_parser("inspect", help="print what a checkpoint holds")
    inspect.set_defaults(action=_inspect)
    consolidate = commands.add_parser("consolidate", help="turn a sharded checkpoint into one file")
    consolidate.set_defaults(action=_consolidate)
    for command in (inspect, consolidate):
        command.add_argument("checkpoint", help="a path or an fsspec URL")
        command.add_argument("--trust", action="store_true", help="load objects of any class, which can run code")
    consolidate.add_argument("output", nargs="?", help="the new file; by default CHECKPOINT.consolidated")
    return parser


def _inspect(args: argparse.Namespace) -> None:
    from .checkpoints.tools import describe

    print(describe(args.checkpoint, weights_only=not args.trust))


def _consolidate(args: argparse.Namespace) -> None:
    from .checkpoints.tools import consolidate

    print(consolidate(args.checkpoint, args.output, weights_only=not args.trust))
