"""Adapters for the programs that host Surefoot. They translate arguments and hold no arithmetic."""
