"""Rows of logits, ordinary and hard."""

import math

import torch

from tests.support import DEVICE

INF, NAN = math.inf, math.nan


def make_row(kind, vocab):
    noise = torch.randn(vocab, device=DEVICE)
    zipf = -1.3 * (torch.randperm(vocab, device=DEVICE) + 1.0).log() + 0.3 * noise
    masked = torch.rand(vocab, device=DEVICE) < 0.9
    return {
        "zipf": zipf,
        "sorted": zipf.sort(descending=True).values,  # the best tokens share a few blocks, as in real vocabularies
        "flat": 0.01 * noise,
        "tied": noise.round(),  # has both zeros
        "equal": torch.full_like(noise, -2.5),
        "large": 3e4 + 3 * noise,
        "masked": zipf.masked_fill(masked, -INF),
        "masked with the lowest float": zipf.masked_fill(masked, torch.finfo().min),
        "nan": zipf.masked_fill(masked, NAN),
        "inf": zipf.masked_fill(~masked, INF),
    }[kind]


KINDS = ["zipf", "sorted", "flat", "tied", "equal", "large", "masked", "masked with the lowest float", "nan", "inf"]
