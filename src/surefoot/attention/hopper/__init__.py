"""The `hopper` backend: the same work list as the portable one, served by a warp-specialised kernel for sm90."""
