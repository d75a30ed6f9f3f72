"""Arguments in, exit code out. Each command calls the function of the same name."""

import gc
import logging
import signal
import sys

import click

from harness.cli.commands import cli
from harness.cli.detection import detect, evaluate
from harness.console import open_closed_streams, say
from harness.errors import BadInput, HarnessError
from harness.memory import reusing_memory, share_one_heap

cli.add_command(detect)
cli.add_command(evaluate)


# Far above Python's own. Collecting torch's objects during its import, and again at exit, takes
# half a second.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 200_000
_KILLED = 128  # a shell's exit code for a signal is this plus its number


def main() -> None:
    """Run the command line, print any error without a traceback, and exit."""
    _prepare_process()
    try:
        with reusing_memory():
            code = cli(standalone_mode=False, prog_name="darknet-harness")
    except click.ClickException as error:
        error.show()
        code = BadInput.exit_code
    except click.Abort:
        say("Interrupted.")
        code = _KILLED + signal.SIGINT
    except HarnessError as error:
        say(f"Error: {error.with_flags or error}")
        code = error.exit_code
    gc.freeze()
    sys.exit(code)


def _prepare_process() -> None:
    """Change what a program may, and what a library must leave alone: signals, streams, memory."""
    for name in ("SIGTERM", "SIGHUP"):  # unwind as on Ctrl-C, to remove the container
        stop = getattr(signal, name, None)  # Windows has no SIGHUP
        if stop and signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, lambda number, _: sys.exit(_KILLED + number))
    open_closed_streams()
    # A failed ssh login is our error to report. Its library would also log a traceback.
    logging.getLogger("paramiko").addHandler(logging.NullHandler())
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    share_one_heap()
