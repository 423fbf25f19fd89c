"""Linear layers in `surefoot bench`."""
