"""The command line. Each subcommand is the module of its name, imported only when it is used."""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from dryfit.cli.parser import parse
from dryfit.core.errors import Unreadable, UsageError


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        gc.set_threshold(200_000)  # imports and scans make many objects and few cycles
        atexit.register(gc.freeze)  # the last collection is a tenth of a small check
    words = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    args = parse(words)
    if argv is None and args.subcommand not in ("run", "rehearse"):  # whose jobs would inherit it
        # numpy's BLAS threads would spin for 0.1 s each. `os.environ`, which stands for the job's, stays as it is.
        os.putenv("OPENBLAS_NUM_THREADS", "1")
    try:
        code = int(import_module(f"dryfit.cli.{args.subcommand}").execute(args))
        sys.stdout.flush()
    except (UsageError, Unreadable) as error:
        from dryfit.core.masking import secrets, values_in, visible
        from dryfit.core.text import localise

        known = values_in([" ".join(words)], os.environ)
        print(f"dryfit: {visible(secrets(localise(error.message, args.lang), known))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return 141
    except Exception:
        from dryfit.cli.crash import crash_report

        print(crash_report(words), file=sys.stderr)
        return 3
    return code
