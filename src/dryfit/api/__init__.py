"""The pipelines that the command line and Python callers share."""
