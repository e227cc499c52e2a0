"""Predicts a job's peak GPU memory from its config, with no torch and no GPU."""
