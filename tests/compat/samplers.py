"""Every sampler of FlashInfer's, with the distribution that it should draw from."""

from typing import NamedTuple

from tests.sampling.reference import distribution


class Case(NamedTuple):
    function: str
    filters: dict
    is_joint: bool = False

    def draw(self, library, logits, **options):
        values = logits if self.function.endswith("logits") else logits.softmax(-1)
        order = {"filter_apply_order": "joint"} if self.is_joint else {}
        return getattr(library.sampling, self.function)(values, *self.filters.values(), **order, **options)

    def probabilities(self, row):
        if not self.is_joint:
            return distribution(row, **self.filters)[1]
        kept = distribution(row, top_k=self.filters["top_k"])[0]
        weights = kept * distribution(row, top_p=self.filters["top_p"])[1]
        return weights / weights.sum()


BOTH = {"top_k": 12, "top_p": 0.7}
CASES = {
    "probs": Case("sampling_from_probs", {}),
    "logits": Case("sampling_from_logits", {}),
    "top-k": Case("top_k_sampling_from_probs", {"top_k": 12}),
    "top-p": Case("top_p_sampling_from_probs", {"top_p": 0.7}),
    "min-p": Case("min_p_sampling_from_probs", {"min_p": 0.1}),
    "both-probs": Case("top_k_top_p_sampling_from_probs", BOTH),
    "both-logits": Case("top_k_top_p_sampling_from_logits", BOTH),
    "joint-probs": Case("top_k_top_p_sampling_from_probs", {"top_k": 12, "top_p": 0.3}, True),
    "joint-logits": Case("top_k_top_p_sampling_from_logits", BOTH, True),
}
