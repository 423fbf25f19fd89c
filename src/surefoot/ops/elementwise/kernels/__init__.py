"""Each lets the next kernel start at once, so a product fetches its first weights while one of these runs.

A row is computed by the same instructions whatever the number of rows, so all are batch-invariant.
"""
