"""The command line: `python -m encfuse doctor | bench MODEL | build MODEL`."""

import argparse
import sys

from encfuse.commands import bench, build, doctor
from encfuse.commands.checkpoints import DTYPES, CheckpointError
from encfuse.ops.build import BuildError
from encfuse.passes.settings import HALF_TYPES


def batch(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m encfuse", description="Fused H100 kernels for stock encoders."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for name, command in {"doctor": doctor, "bench": bench, "build": build}.items():
        parsers[name] = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        parsers[name].set_defaults(run=command.run)
    for name in ("bench", "build"):
        parsers[name].add_argument("model", help="a hub name or a folder")
        parsers[name].add_argument(
            "--dtype", choices=DTYPES, help="by default bfloat16 if the checkpoint is, and otherwise float16"
        )
        parsers[name].add_argument("--precision", choices=HALF_TYPES, help="encfuse's option of that name")
    parsers["bench"].add_argument(
        "--batch", dest="batches", nargs="+", type=batch, default=[1, 32], metavar="N", help="default: 1 32"
    )
    return parser


def main(arguments: list[str] | None = None) -> None:
    options = vars(_parser().parse_args(arguments))
    try:
        options.pop("run")(**options)
    except (CheckpointError, BuildError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
