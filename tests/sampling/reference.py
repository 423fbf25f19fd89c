"""Sampling in float64, by sorting. It shares no code with the library."""

import math

import numpy

TOP_P_SLACK = 1e-5  # the contract: a token whose mass ahead is this close to p may fall either side


def distribution(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, slack=0.0):
    """Returns which tokens of one row are kept, and the probability of each."""
    logits = numpy.nan_to_num(row.double().cpu().numpy(), nan=-math.inf, posinf=math.inf, neginf=-math.inf)
    order = numpy.lexsort((numpy.arange(len(logits)), -logits))
    order = order[logits[order] == math.inf] if logits.max() == math.inf else order[logits[order] > -math.inf]
    kept, probabilities = numpy.zeros(len(logits), bool), numpy.zeros(len(logits))
    if len(order):
        if temperature < 1e-5:
            order, temperature = order[:1], 1.0
        gaps = numpy.zeros(len(order)) if logits.max() == math.inf else logits[order] - logits.max()
        weights = numpy.exp(gaps / temperature)
        weights = weights[weights >= min_p][: top_k if top_k > 0 else None]
        if top_p < 1:
            ahead = (numpy.cumsum(weights) - weights) / weights.sum()
            weights = weights[: max(1, int((ahead < top_p + slack).sum()))]
        kept[order[: len(weights)]] = True
        probabilities[order[: len(weights)]] = weights / weights.sum()
    return kept, probabilities


def bounds(row, **parameters):
    """The tokens that must be kept, and those that may be."""
    return [distribution(row, **parameters, slack=slack)[0] for slack in (-TOP_P_SLACK, TOP_P_SLACK)]


def fits(tokens, probabilities):
    """A chi-squared test at about five sigma, over bins of at least ten expected draws."""
    counts = numpy.bincount(tokens.cpu().numpy(), minlength=len(probabilities))
    if counts[probabilities == 0].any():
        return False
    order = numpy.argsort(-probabilities, kind="stable")
    expected = probabilities[order] * len(tokens)
    edges = numpy.unique(
        numpy.searchsorted(numpy.cumsum(expected), numpy.arange(0, len(tokens) - 10, max(10, len(tokens) / 50)))
    )
    observed, expected = numpy.add.reduceat(counts[order], edges), numpy.add.reduceat(expected, edges)
    freedom = max(1, len(edges) - 1)
    statistic = ((observed - expected) ** 2 / expected).sum()
    return (statistic / freedom) ** (1 / 3) < 1 - 2 / (9 * freedom) + 5 * math.sqrt(
        2 / (9 * freedom)
    )  # Wilson-Hilferty
