"""The public call."""
