"""The subcommands. Each imports what it needs, so that `--help` answers without torch."""

import argparse
import sys

from ..errors import CheckpointError, MisconfigurationException
from ..utils.sizes import byte_count
from ..version import __version__

_TRAINER_CALLS = {
    "fit": "train the module that a YAML config names",
    "validate": "run one validation pass",
    "test": "run one test pass",
    "predict": "run one prediction pass",
}


def main(argv: list[str] | None = None) -> int:
    """Run a subcommand, and return the exit code: 2 for a mistake in what was given."""
    argv = sys.argv[1:] if argv is None else argv
    command = next(iter(argv), "")
    if command == "run":  # all that follows belongs to the script
        from ..compat.script import run

        return run(argv[1:])
    # Other errors during training come from the user's code, and keep their traceback.
    mistakes = (CheckpointError, MisconfigurationException, *([] if command in _TRAINER_CALLS else [OSError]))
    try:
        if command in _TRAINER_CALLS:
            from ..cli.lightning_cli import LightningCLI
            from ..compat import finder

            finder.install()  # the classes that a config names may import Lightning
            LightningCLI(args=argv, parser_kwargs={"prog": "fulmen"})
        elif command in ("estimate", "plan"):
            _estimate(*_parser().parse_known_args(argv))
        else:
            args = _parser().parse_args(argv)
            args.action(args)
    except mistakes as error:
        remedy = "--weights_only=false" if command in _TRAINER_CALLS else "--trust"
        print(f"error: {str(error).replace('weights_only=False', remedy)}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        if "pip install" not in str(error):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("fulmen", description="A small, fast PyTorch trainer with Lightning's API.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in {**_TRAINER_CALLS, "run": "run a script that imports Lightning, on Fulmen"}.items():
        commands.add_parser(name, help=summary)

    estimate = commands.add_parser(
        "estimate",
        help="say how much memory each rank of a config's run needs",
        epilog="All other arguments, such as --config and --trainer.precision, are those of `fulmen fit`.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    estimate.add_argument("--strategy", nargs="+", metavar="NAME", help="default: the config's")
    estimate.add_argument("--devices", nargs="+", type=int, metavar="N", help="over all nodes (default: the config's)")
    estimate.add_argument("--memory", metavar="SIZE", help="that of one card, such as 80GB, to be told what fits")
    estimate.add_argument("--rank", type=_number_or_word, help="a number, each, or fullest (the default)")
    estimate.add_argument("--devices-per-node", type=int, metavar="N", help="default: 8 with --devices")

    plan = commands.add_parser(
        "plan",
        help="list the set-ups under which a config's run fits",
        epilog=estimate.epilog,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    plan.add_argument("--memory", metavar="SIZE", required=True, help="that of one card, such as 80GB")
    plan.add_argument("--devices", type=int, metavar="N", help="over all nodes (default: the config's)")
    plan.add_argument("--devices-per-node", type=int, metavar="N", help="default: 8 with --devices")

    inspect = commands.add_parser("inspect", help="print what a checkpoint holds")
    inspect.set_defaults(action=_inspect)
    consolidate = commands.add_parser("consolidate", help="turn a sharded checkpoint into one file")
    consolidate.set_defaults(action=_consolidate)
    export = commands.add_parser("export", help="write a checkpoint's weights as a folder of safetensors files")
    export.set_defaults(action=_export)
    for command in (inspect, consolidate, export):
        command.add_argument("checkpoint", help="a path or an fsspec URL")
        command.add_argument("--trust", action="store_true", help="load objects of any class, which can run code")
    consolidate.add_argument("output", nargs="?", help="the new file; by default CHECKPOINT.consolidated")
    export.add_argument("output", help="the folder")
    export.add_argument("--module", metavar="NAME", help="a submodule (default: the Hugging Face model, or else all)")
    export.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="convert floats to this")
    export.add_argument("--max-file-size", type=byte_count, default="2GB", metavar="SIZE", help="default: %(default)s")
    export.add_argument("--merge", action="store_true", help="write the base with its LoRA added in")
    export.add_argument("--base", metavar="SOURCE", help="the pretrained weights that the checkpoint leaves out")
    export.add_argument("--config", metavar="FILE", help="a config.json, for a checkpoint that holds none")

    plot = commands.add_parser("plot", help="draw the logged curves of runs to an image")
    plot.add_argument(
        "runs", nargs="+", metavar="RUN", help="a folder with CSV or TensorBoard logs, or with such folders"
    )
    plot.add_argument("-o", "--output", default="curves.png", help="a .png, .svg or .pdf file (default: %(default)s)")
    plot.add_argument("-m", "--metrics", nargs="+", metavar="NAME", help="the metrics to draw (default: all)")
    plot.set_defaults(action=_plot)

    commands.add_parser("strategies", help="list the names that strategy= takes").set_defaults(action=_strategies)
    doctor = commands.add_parser("doctor", help="check versions, devices and a two-rank collective")
    doctor.add_argument("--strategies", action="store_true", help="also train, save and resume under each strategy")
    doctor.set_defaults(action=_doctor)
    return parser


def _number_or_word(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _estimate(args: argparse.Namespace, of_fit: list[str]) -> None:
    from .estimate import estimate_config, plan_config

    run = plan_config if args.command == "plan" else estimate_config
    print(run(of_fit, **{name: value for name, value in vars(args).items() if name != "command"}))


def _inspect(args: argparse.Namespace) -> None:
    from ..trainer.checkpoints.tools import describe

    print(describe(args.checkpoint, weights_only=not args.trust))


def _consolidate(args: argparse.Namespace) -> None:
    from ..trainer.checkpoints.tools import consolidate

    print(consolidate(args.checkpoint, args.output, weights_only=not args.trust))


def _export(args: argparse.Namespace) -> None:
    import torch

    from ..trainer.checkpoints.export import export

    options = {name: vars(args)[name] for name in ("max_file_size", "merge", "base", "config")}
    dtype = args.dtype and getattr(torch, args.dtype)
    layout = export(args.checkpoint, args.output, args.module, dtype=dtype, weights_only=not args.trust, **options)
    print(f"{args.output}: {len(layout.names)} tensors, {' and '.join(layout.texts) or 'no config'}")


def _plot(args: argparse.Namespace) -> None:
    from .plot import plot

    plot(args.runs, args.output, args.metrics)
    print(args.output)


def _strategies(args: argparse.Namespace) -> None:
    from ..strategies import StrategyRegistry

    rows = {"auto": "single_device for one device, and ddp for several"}
    rows |= {name: StrategyRegistry[name]["description"] for name in sorted(StrategyRegistry.available_strategies())}
    for name, description in rows.items():
        print(f"{name:{max(map(len, rows))}}  {description}")


def _doctor(args: argparse.Namespace) -> None:
    from .doctor import examine

    is_well = examine()
    if args.strategies:
        from .doctor_strategies import try_strategies

        print()
        is_well &= try_strategies()
    if not is_well:
        sys.exit(1)
