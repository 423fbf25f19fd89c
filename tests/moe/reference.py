"""Routing and experts in float64, written apart from the library."""

import math

import torch
from torch.nn import functional

ACTIVATIONS = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "swiglu_oai": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
}


def activated(sums, activation, limit=None, interleaved=False):
    if activation == "relu2":
        return sums.relu() ** 2
    gate, up = (sums[:, 0::2], sums[:, 1::2]) if interleaved else sums.chunk(2, 1)
    limit = limit or (7 if activation == "swiglu_oai" else math.inf)
    return ACTIVATIONS[activation](gate.clamp(max=limit), up.clamp(-limit, limit))


def route_token(logits, top_k, scoring="softmax", renormalize=True, bias=None, groups=1, top_groups=1, scale=1.0):
    """Its ids and weights, as lists. Python's sort is stable, so ties go to the lower."""
    scores = (logits.double().softmax(0) if scoring == "softmax" else logits.double().sigmoid()).tolist()
    keys = (
        logits.tolist() if bias is None else [score + extra for score, extra in zip(scores, bias.tolist(), strict=True)]
    )
    size = len(keys) // groups
    standing = [
        sum(sorted(keys[first : first + size])[-1 if bias is None else -2 :]) for first in range(0, len(keys), size)
    ]
    kept = sorted(range(groups), key=lambda group: -standing[group])[:top_groups]
    ids = sorted((expert for expert in range(len(keys)) if expert // size in kept), key=lambda each: -keys[each])[
        :top_k
    ]
    total = sum(scores[expert] for expert in ids) if renormalize else 1
    return ids, [scores[expert] / total * scale for expert in ids]
