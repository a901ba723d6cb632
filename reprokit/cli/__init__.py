"""The command line. Each command parses its arguments, calls the API, and prints what `reports` makes of the result.

A command imports the API in its body if that brings in packages which `--help`, completion and its module's other
commands do not need, such as the compiler, ONNX or Jinja.
"""

import gc
import sys

_INTERRUPTED = 130
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> None:
    # This process is ours alone. Importing and planning make many objects and few cycles, so that collecting as often
    # as Python does by default would take a fifth of their time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        # Importing Typer and NumPy is much of a short command's time, so Ctrl-C may well come here.
        from reprokit.cli.exit_status import run_command_line

        sys.exit(run_command_line())
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    finally:
        # The process ends here, so the last collection would only walk everything that was imported.
        gc.freeze()
