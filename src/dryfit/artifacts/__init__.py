"""Lazy, read-only views of what a job refers to. Nothing here runs the user's code or loads weights."""
