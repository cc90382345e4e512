"""The `hbmap` command: argument parsing and exit codes."""

import gc
import sys
from argparse import REMAINDER, ArgumentError, ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper

from torch_hbmap import __version__
from torch_hbmap.core.errors import InputError
from torch_hbmap.experiments.runner import report_error

_COMMANDS = {
    "run": "reconstruct a measurement, or simulate one and reconstruct that",
    "compare": "score methods on true images, and write tables and figures",
    "train": "learn a model's parameters from true images",
}
_EXIT_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: the value of an `Outcome`, or 130 if interrupted."""
    if isinstance(sys.stdout, TextIOWrapper):  # the terminal's encoding may lack λ
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = ArgumentParser(
        prog="hbmap",
        description="Image reconstruction that chooses its own λ.",
        epilog="commands:\n" + "\n".join(f"  {name:9}{text}" for name, text in _COMMANDS.items()),
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("settings", nargs=REMAINDER, help="see hbmap COMMAND --help")
    arguments = parser.parse_args(argv)
    try:
        command = import_module(f"{__name__}.{arguments.command}")
        gc.freeze()  # otherwise the collection after each figure traverses all of torch
        return int(command.main(arguments.settings))
    except ArgumentError as error:
        return int(report_error(InputError(error)))
    except Exception as error:
        return int(report_error(error))
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    finally:
        gc.unfreeze()
