"""Turns the records of `dryfit run` into a report."""

from dryfit.logs.runs.folder import is_run
from dryfit.logs.runs.verdict import read_run

__all__ = ["is_run", "read_run"]
