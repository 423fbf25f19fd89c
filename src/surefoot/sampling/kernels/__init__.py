"""Triton kernels for sampling, with no sort.

`summarise` reads the logits once, on all SMs, and keeps the maximum and the mass of each block of tokens. One program
per row then works on those summaries, and goes back to the logits only for blocks whose maximum shows that they matter.
Its time is a chain of reductions and round trips to the L2, each of a few hundred cycles. A hard row adds passes over
the logits, which a team of programs may share.
"""
