"""The standard benchmark: its cases, the rivals, how they are timed and checked, and the report."""
