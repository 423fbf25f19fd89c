"""The choices that `surefoot tune` can make for a layer of experts."""
