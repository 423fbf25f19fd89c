"""Tuning that is optional and remembered: pruning with reasons, trials, the stored table, and `autotune`."""
