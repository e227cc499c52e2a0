"""Starts a job under the probe and watches it, for `run` and `rehearse`."""

from dryfit.supervisor.watch import Run, supervise

__all__ = ["Run", "supervise"]
