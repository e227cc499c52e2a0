"""The code that runs inside the job's processes: Python 3.8 or later, the standard library, relative imports only.

In a job it is loaded as `_dryfit_probe`, so that neither dryfit nor its dependencies become importable there.
"""
