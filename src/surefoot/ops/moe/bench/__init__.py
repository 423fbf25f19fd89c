"""The cases of experts in `surefoot bench`."""
