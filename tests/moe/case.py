"""One layer's tensors, with inputs for it and the check of its results."""

import torch

import surefoot as sf
from tests.linear import case as linear
from tests.linear import four_bit
from tests.linear import reference as linear_reference
from tests.linear.case import HAS_FP8
from tests.moe import reference
from tests.support import DEVICE, HALF, HAS_GPU

_SHRINK = 64  # of an exact x, so that its activations are about 1


class Case:
    """Each expert is two linear cases. With ``exact`` no sum of the first is rounded, and with relu2 nor is its square.

    Then the codes of the activations are certain. Otherwise a last bit can change one, by up to an eighth.
    """

    def __init__(
        self, form="dense", experts=5, top_k=2, hidden=144, width=80, *, activation="silu", dtype=HALF, **options
    ):
        hidden, width = (four_bit.suitable_k(form, k) for k in (hidden, width))
        self.experts, self.top_k, self.hidden, self.dtype, self.activation = experts, top_k, hidden, dtype, activation
        self.exact, bias = options.pop("exact", False), options.pop("bias", True)
        rows, self.options = width * (1 + (activation != "relu2")), options
        self.first = [linear.Case(form, rows, hidden, dtype=dtype, bias=bias, exact=self.exact) for _ in range(experts)]
        self.second = [linear.Case(form, hidden, width, dtype=dtype, bias=bias) for _ in range(experts)]
        for each in self.first if self.exact else ():
            each.bias = each.bias / _SHRINK if bias else None
            each.input_scale = None if each.input_scale is None else each.input_scale / _SHRINK
        self.rounding = self.first[0].rounding
        self.w_in, self.w_out = _weight(self.first), _weight(self.second)

    def layer(self, backend="auto", **options):
        own = {
            "top_k": self.top_k,
            "activation": self.activation,
            "bias_in": _stacked(self.first, "bias"),
            "bias_out": _stacked(self.second, "bias"),
            "input_scale": self.first[0].input_scale,
            "intermediate_scale": self.second[0].input_scale,
            "dtype": self.dtype,
            "max_tokens": 1024,
            "fp8_inputs": bool(self.rounding),
        }
        experts = sf.Experts(self.w_in, self.w_out, backend=backend, **own | self.options | options)
        self._rounds = bool(self.rounding) and (HAS_FP8 or not HAS_GPU or experts.backend == "torch")
        return experts

    def inputs(self, tokens):
        """x, ids and weights. The experts are unevenly liked."""
        liking = torch.rand(tokens, self.experts, device=DEVICE) + torch.rand(self.experts, device=DEVICE) / 2
        weights = 0.25 + torch.rand(tokens, self.top_k, device=DEVICE)
        x = self.first[0].inputs(tokens) / (_SHRINK if self.exact else 1)
        return x, liking.topk(self.top_k).indices.int(), weights

    def expected(self, x, ids, weights):
        """The sums, and the sum of their terms' norms for each token."""
        sums, sizes = torch.zeros_like(x, dtype=torch.float64), torch.zeros(len(x), dtype=torch.float64, device=DEVICE)
        for expert in set(ids.flatten().tolist()) & set(range(self.experts)):
            tokens, choices = torch.where(ids == expert)
            activated = reference.activated(
                self._product(self.first[expert], x[tokens]), self.activation, **self.options
            )
            terms = self._product(self.second[expert], activated.to(self.dtype)) * weights[tokens, choices, None]
            sums.index_add_(0, tokens, terms)
            sizes.index_add_(0, tokens, terms.norm(dim=1))
        return sums, sizes

    def assert_matches(self, x, ids, weights, y):
        """Two roundings to the type follow the activations, and their own may fall either way."""
        assert (y.shape, y.dtype) == (x.shape, self.dtype)
        tolerance = max(torch.finfo(self.dtype).eps, 2**-19)
        if self._rounds:  # the tensor cores keep 14 bits of a sum
            tolerance += 2**-10 if self.exact and self.activation == "relu2" else 0.05
        sums, sizes = self.expected(x, ids, weights)
        errors = (y.double() - sums).norm(dim=1)
        wrong = (~(errors <= tolerance * sizes)).nonzero().flatten()
        assert not len(wrong), (
            f"{len(wrong)} of {len(x)} tokens, as {wrong[:5].tolist()} by {(errors / sizes)[wrong[:5]]}"
        )

    def _product(self, case, x):
        if self._rounds:
            scales = case.input_scales(x).float()  # in float32, so that near ties fall as they do in a kernel
            x = linear_reference.nearest_e4m3((x.float() * scales.reciprocal()).double()) * scales
        return linear_reference.product(x, case.matrix(), case.bias)


def _stacked(cases, name):
    return None if getattr(cases[0], name) is None else torch.stack([getattr(case, name) for case in cases])


def _weight(cases):
    if cases[0].kind in four_bit.KINDS:
        return four_bit.stacked([case.checkpoint() for case in cases]).weight()
    values, scales = _stacked(cases, "values"), _stacked(cases, "scales")
    return (
        sf.Weight.dense(values)
        if scales is None
        else sf.Weight.fp8(values, scales, (128, 128) if scales.dim() == 3 else None)
    )
