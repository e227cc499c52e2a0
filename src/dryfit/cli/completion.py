"""`dryfit completion`."""

from __future__ import annotations

from argparse import Namespace

import shtab

from dryfit.cli.parser import build


def execute(args: Namespace) -> int:
    print(shtab.complete(build(), shell=args.shell))
    return 0
