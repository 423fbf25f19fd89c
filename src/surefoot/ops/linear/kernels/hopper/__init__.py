"""The sm90 kernel, in Gluon. Start with `gemm`."""
