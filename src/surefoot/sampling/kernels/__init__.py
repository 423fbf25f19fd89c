"""Triton kernels for sampling, with no sort.

`summarise` reads the logits once, on all SMs, and keeps the maximum and the mass of each block of tokens. One program
per row then works on those summaries, and goes back to the logits only for blocks whose maximum shows that they matter.

Tokens rank by logit, then by lower id. Every filter keeps a prefix of that order, so a `Mark`, the last token kept,
describes what any mix of filters leaves.
"""
