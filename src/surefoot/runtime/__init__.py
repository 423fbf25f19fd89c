"""Declare a kernel variant, find or compile it, and launch it."""
