"""The command line, run in this process."""

import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from dryfit.cli import main


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def causes(self):
        """Of the errors, in order."""
        return [finding["cause"] for finding in self.json["findings"] if finding["severity"] == "error"]

    def finding(self, cause):
        found = [finding for finding in self.json["findings"] if finding["cause"] == cause]
        assert found, self.out
        return found[0]


def dryfit(*args, cwd=None, stdin="", env=None):
    """The hub is off unless `env` says otherwise."""
    out, err, before = io.StringIO(), io.StringIO(), Path.cwd()
    variables = {"HF_HUB_OFFLINE": "1", "LC_ALL": "C.UTF-8", **(env or {})}
    source = io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin))
    os.chdir(cwd or before)
    try:
        with (
            redirect_stdout(out),
            redirect_stderr(err),
            mock.patch("sys.stdin", source),
            mock.patch.dict(os.environ, variables),
        ):
            code = main([str(argument) for argument in args])
    except SystemExit as stop:
        code = stop.code
    finally:
        os.chdir(before)
    assert code != 3, err.getvalue()
    return Result(code, out.getvalue(), err.getvalue())


def check(*args, **options):
    return dryfit("check", "--format", "json", *args, **options)
