"""A layer of experts for servers: build it once, and call it with any number of tokens and any routing."""

from typing import Any

import torch
from torch import Tensor

from surefoot import checks
from surefoot.errors import InputError
from surefoot.ops.linear.api.layer import static_scale
from surefoot.ops.linear.weight import Weight, format_of, packed_alike
from surefoot.ops.moe.api import engine, routing
from surefoot.ops.moe.backends.base import Layer, Projection, RouterLogits, TopK
from surefoot.ops.moe.backends.workspace import lay_out
from surefoot.ops.moe.kernels.arguments import GATED, MAX_EXPERTS, Activation
from surefoot.ops.moe.spec import ACTIVATIONS, MAX_SLOTS, ExpertsSpec
from surefoot.runtime.finder import check_start_up
from surefoot.runtime.workspace import layer_workspace


class Experts:
    """``y[token] = sum over its slots of weight * w_out[id] @ activation(w_in[id] @ x[token])``. Its kernels load here.

    w_in:               ``[experts, 2 * width, hidden]``, the gate's rows first. With no gate, half as many
    w_out:              ``[experts, hidden, width]``, in the same format
    activation:         "silu", "gelu_tanh", "swiglu_oai" (gpt-oss's), or "relu2", which has no gate
    limit:              clamps the gate from above and the up projection on both sides. "swiglu_oai" has 7 by default
    interleaved:        the rows of the gate and of the up projection alternate, as in gpt-oss's checkpoints
    bias_in, bias_out:  ``[experts, rows]`` of each weight, of ``dtype`` or float32
    expert_map:         int32 ``[all experts]``, where this layer has only some: each one's place here, or -1
    intermediate_scale: as ``input_scale``, for what passes between the products

    The other options are `Linear`'s.
    """

    def __init__(
        self,
        w_in: Weight,
        w_out: Weight,
        *,
        top_k: int,
        activation: str = "silu",
        limit: float | None = None,
        interleaved: bool = False,
        bias_in: Tensor | None = None,
        bias_out: Tensor | None = None,
        expert_map: Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
        max_tokens: int | None = 8192,
        fp8_inputs: bool = False,
        input_scale: float | Tensor | None = None,
        intermediate_scale: float | Tensor | None = None,
        batch_invariant: bool = False,
        workspace: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        stacks = _stacks_of(w_in, w_out)
        spec = self._spec = _spec_of(*stacks, top_k, activation, dtype, fp8_inputs, batch_invariant)
        self.w_in, self.w_out, self.top_k, self.dtype, self.device = w_in, w_out, spec.top_k, dtype, w_in.device
        if self.device.type == "meta":
            raise InputError("w_in is on meta, so it has no values; only Experts.workspace_needed takes such a one.")
        self._limit = MAX_SLOTS // spec.top_k if max_tokens is None else _most_tokens(max_tokens, spec)
        self.max_tokens = None if max_tokens is None else self._limit
        scale = static_scale("input_scale", input_scale, fp8_inputs, self.device)
        first = self._projection(stacks[0], ("bias_in", bias_in), scale)
        scale = static_scale("intermediate_scale", intermediate_scale, fp8_inputs, self.device)
        second = self._projection(stacks[1], ("bias_out", bias_out), scale)
        function = _activation(activation, limit, interleaved)
        self._choices = spec.experts if expert_map is None else _length_of_map(expert_map, self.device)
        size = None if max_tokens is None else lay_out(spec, self._limit).size
        workspace = layer_workspace(workspace, size, self.device, "Experts")
        check_start_up()
        self._choice = engine.choose_backend(backend, spec, first.weight.values, second.weight.values)
        self.backend, self.workspace_bytes = self._choice.name, size or 0
        self._engine = engine.engine_for(self.backend, spec, self._limit, self.device)
        self._layer = Layer(first, second, function, bool(interleaved), expert_map, workspace)
        self._mix = self._engine.backend.bind(self._layer)

    def __getstate__(self) -> dict[str, Any]:
        """A layer holds its tensors' addresses, so a copy must be built anew."""
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Experts.__init__(self, **arguments)

    @staticmethod
    def workspace_needed(
        w_in: Weight,
        w_out: Weight,
        *,
        top_k: int,
        activation: str = "silu",
        dtype: torch.dtype = torch.bfloat16,
        max_tokens: int = 8192,
        fp8_inputs: bool = False,
    ) -> int:
        """The ``workspace_bytes`` of such a layer, on any backend. The weights may be on the ``meta`` device."""
        spec = _spec_of(*_stacks_of(w_in, w_out), top_k, activation, dtype, fp8_inputs, batch_invariant=False)
        return lay_out(spec, _most_tokens(max_tokens, spec)).size

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, out: Tensor | None = None) -> Tensor:
        """``[tokens, hidden]`` to the same, by int32 and float32 ``[tokens, top_k]``. An unknown id adds nothing.

        With ``out`` and a workspace, the GPU backends allocate nothing. ``out`` may be ``x``.
        """
        self._check(x)
        return self._run(x, routing.chosen(ids, weights, (len(x), self.top_k), self.device), out)

    def from_logits(
        self,
        x: Tensor,
        logits: Tensor,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        bias: Tensor | None = None,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        padding: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """The same bits as `route` and then the call. For a token or two it saves a launch."""
        self._check(x)
        checks.tensor("logits", logits, (len(x), self._choices), checks.FLOATS, self.device)
        scored = routing.scored(logits, self.top_k, scoring, renormalize, bias, groups, top_groups, scale, padding)
        return self._run(x, scored, out)

    def explain(self) -> str:
        """The backend that was chosen, what it runs for each number of tokens, and why the others were not."""
        return self._choice.explain([*self._mix.describe(), f"workspace: {self.workspace_bytes:,} bytes"])

    def _check(self, x: Tensor) -> None:
        checks.layer_input(x, self._spec.hidden, self.dtype, self.device, self._limit)

    def _run(self, x: Tensor, chosen: TopK | RouterLogits, out: Tensor | None) -> Tensor:
        if out is None:
            out = torch.empty(x.shape, dtype=self.dtype, device=self.device)
        else:
            checks.tensor("out", out, x.shape, (self.dtype,), self.device)
            checks.separate_rows("out", out)
        if torch.compiler.is_compiling():
            engine.call_compiled(self._engine, self._layer, x, chosen, out)
        elif len(x):
            self._mix(x, chosen, out)
        return out

    def _projection(self, weight: Weight, named_bias: tuple[str, Tensor | None], scale: Tensor | None) -> Projection:
        name, bias = named_bias
        if bias is not None:
            checks.tensor(name, bias, weight.shape[:2], (self.dtype, torch.float32), self.device)
            checks.unit_stride(name, bias)
            bias = bias.detach()
        return Projection(weight._stored, bias, scale)


def _stacks_of(w_in: Weight, w_out: Weight) -> tuple[Weight, Weight]:
    for name, weight in (("w_in", w_in), ("w_out", w_out)):
        if not isinstance(weight, Weight):
            raise InputError(f"{name} is {checks.a_type(weight)}; it must be a Weight, such as Weight.dense(matrices).")
        if len(weight.shape) != 3:
            raise InputError(f"{name} has shape {list(weight.shape)}; it must have an axis of experts first.")
    return packed_alike(w_in, w_out)


def _spec_of(
    w_in: Weight,
    w_out: Weight,
    top_k: int,
    activation: str,
    dtype: torch.dtype,
    fp8_inputs: bool,
    batch_invariant: bool,
) -> ExpertsSpec:
    checks.one_of("activation", activation, ACTIVATIONS)
    (experts, hidden, width), gated = w_out.shape, ACTIVATIONS[activation].kind == GATED
    if w_in.shape != (wanted := (experts, width * (1 + gated), hidden)):
        raise InputError(
            f"w_in has shape {list(w_in.shape)}; with {activation} and a w_out of {list(w_out.shape)} it must be "
            f"{list(wanted)}."
        )
    format, other = (format_of(each, fp8_inputs) for each in (w_in, w_out))
    if (w_in.device, format) != (w_out.device, other):
        raise InputError(f"w_in is {w_in} and w_out is {w_out}; they must have one format and one device.")
    return ExpertsSpec(
        experts=experts,
        top_k=top_k,
        hidden=hidden,
        width=width,
        gated=gated,
        dtype=dtype,
        batch_invariant=batch_invariant,
        **format,
    )


def _most_tokens(max_tokens: int, spec: ExpertsSpec) -> int:
    return checks.integer("max_tokens", max_tokens, 1, MAX_SLOTS // spec.top_k)


def _activation(name: str, limit: float | None, interleaved: bool) -> Activation:
    if (checks.switch("interleaved", interleaved) or limit is not None) and ACTIVATIONS[name].kind != GATED:
        raise InputError(f"{'interleaved' if interleaved else 'limit'} is given, and {name} has no gate.")
    return ACTIVATIONS[name] if limit is None else ACTIVATIONS[name]._replace(limit=checks.number("limit", limit, 0))


def _length_of_map(expert_map: Tensor, device: torch.device) -> int:
    checks.tensor("expert_map", expert_map, ("all experts",), (torch.int32,), device)
    checks.unit_stride("expert_map", expert_map)
    if not 1 <= len(expert_map) <= MAX_EXPERTS:
        raise InputError(f"expert_map has {len(expert_map):,} experts; there must be from 1 to {MAX_EXPERTS:,}.")
    return len(expert_map)
