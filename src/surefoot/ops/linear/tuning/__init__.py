"""The choices that `surefoot tune` can make for a linear layer."""
