"""The command line: parse arguments, call one command, print its result, and exit."""

import atexit
import gc
import os
import sys
import traceback

# Importing these modules registers their commands.
from ganaudit.cli import analysis_commands, audit_commands, service_commands  # noqa: F401
from ganaudit.cli.app import OutcomeExit, app
from ganaudit.runtime.errors import AuditError
from ganaudit.runtime.formatting import escape_control_characters

OUTCOME_EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}
ERROR_EXIT_CODE = 2


def main() -> None:
    """Run the command line and exit with the outcome's code, or with 2 on any error.

    Python and typer exit with 1 on a crash, which would be mistaken for a failed audit.
    """
    exit_code = ERROR_EXIT_CODE
    # Searching every installed package for pydantic plugins is 4% of the run time of `gate`.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    atexit.register(_skip_final_garbage_collection)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except OutcomeExit as outcome_exit:
        exit_code = OUTCOME_EXIT_CODES[outcome_exit.args[0]]
    except SystemExit as system_exit:
        exit_code = ERROR_EXIT_CODE if system_exit.code else 0
    except (AuditError, OSError, MemoryError) as error:
        print(
            escape_control_characters(f"Error: {str(error) or type(error).__name__}"),
            file=sys.stderr,
        )
    except Exception:
        traceback.print_exc()
    sys.exit(exit_code)


def _skip_final_garbage_collection() -> None:
    """Skip garbage collection at interpreter exit, which is 10% of the run time of `gate`."""
    if "triton" not in sys.modules:  # triton, which timm imports, would report memory leaks
        gc.freeze()
