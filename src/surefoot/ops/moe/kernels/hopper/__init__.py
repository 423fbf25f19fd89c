"""The sm90 product, in Gluon. Start with `gemm`."""
