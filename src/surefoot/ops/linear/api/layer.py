"""A linear layer for servers: build it once, and call it with any number of tokens."""

from typing import Any, NamedTuple

import torch

from surefoot import checks
from surefoot.errors import InputError
from surefoot.ops.limits import MAX_TOKENS
from surefoot.ops.linear.api import engine
from surefoot.ops.linear.backends.base import Layer, QuantizedInput, TakesRounded
from surefoot.ops.linear.backends.workspace import lay_out
from surefoot.ops.linear.spec import LinearSpec
from surefoot.ops.linear.weight import Weight, format_of, single_scale
from surefoot.runtime.finder import check_start_up
from surefoot.runtime.workspace import layer_workspace


class Rounded(NamedTuple):
    """One layer's x, which a norm or an activation has written in e4m3. It stands for ``[tokens, k]``."""

    layer: "Linear"
    tokens: int
    room: QuantizedInput

    @property
    def ndim(self) -> int:
        return 2


class Linear:
    """``y = x @ weight.T + bias``, summed in float32 and rounded once. Its kernels are loaded here.

    bias:            ``[n]``, of ``dtype`` or float32
    dtype:           of ``x`` and of the result
    max_tokens:      with None there is no limit and no workspace: a call allocates what it needs, on its own stream
    fp8_inputs:      with an fp8 weight, ``x`` may be rounded to e4m3: by ``input_scale``, or else by a scale for each
                     token, and for each 128 columns if the weight has block scales
    batch_invariant: a row's bits do not depend on the number of rows
    workspace:       a uint8 tensor of at least `workspace_needed`, which the layers of one stream may share. It need
                     not be zeroed. Without one, the layer allocates its own
    """

    def __init__(
        self,
        weight: Weight,
        *,
        bias: torch.Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
        max_tokens: int | None = 8192,
        fp8_inputs: bool = False,
        input_scale: float | torch.Tensor | None = None,
        batch_invariant: bool = False,
        workspace: torch.Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        spec = self._spec = _spec_of(weight, dtype, fp8_inputs, batch_invariant)
        self.weight, self.dtype, self.device = weight, dtype, weight.device
        if self.device.type == "meta":
            raise InputError("weight is on meta, so it has no values; only Linear.workspace_needed takes such a one.")
        self._limit = MAX_TOKENS if max_tokens is None else checks.integer("max_tokens", max_tokens, 1, MAX_TOKENS)
        self.max_tokens = None if max_tokens is None else self._limit
        if bias is not None:
            checks.tensor("bias", bias, (spec.n,), (dtype, torch.float32), self.device)
            bias = bias.detach()
        scale = static_scale("input_scale", input_scale, fp8_inputs, self.device)
        size = None if max_tokens is None else lay_out(spec, self._limit).size
        workspace = layer_workspace(workspace, size, self.device, "Linear")
        check_start_up()
        self._choice = engine.choose_backend(backend, spec, weight._stored.values)
        self.backend, self.workspace_bytes = self._choice.name, size or 0
        self._engine = engine.engine_for(self.backend, spec, self._limit, self.device)
        self._layer = Layer(weight._stored, bias, scale, workspace)
        self._multiply = self._engine.backend.bind(self._layer)

    def __getstate__(self) -> dict[str, Any]:
        """A layer holds its tensors' addresses, so a copy must be built anew."""
        _, bias, input_scale, workspace = self._layer
        return {
            "weight": self.weight,
            "bias": bias,
            "dtype": self.dtype,
            "max_tokens": self.max_tokens,
            "fp8_inputs": self._spec.fp8_inputs or input_scale is not None,
            "input_scale": input_scale,
            "batch_invariant": self._spec.batch_invariant,
            "workspace": workspace,
            "backend": self.backend,
        }

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        Linear.__init__(self, **arguments)

    @staticmethod
    def workspace_needed(
        weight: Weight, *, dtype: torch.dtype = torch.bfloat16, max_tokens: int = 8192, fp8_inputs: bool = False
    ) -> int:
        """The ``workspace_bytes`` of such a layer, on any backend. The weight may be on the ``meta`` device."""
        spec = _spec_of(weight, dtype, fp8_inputs, batch_invariant=False)
        return lay_out(spec, checks.integer("max_tokens", max_tokens, 1, MAX_TOKENS)).size

    def __call__(self, x: torch.Tensor | Rounded, out: torch.Tensor | None = None) -> torch.Tensor:
        """``[tokens, k]`` to ``[tokens, n]``. With ``out`` and a workspace, the GPU backends allocate nothing."""
        if isinstance(x, Rounded):
            return self._from_rounded(x, out)
        spec, dtype, device = self._spec, self.dtype, self.device
        shape = x.shape if isinstance(x, torch.Tensor) else ()
        if len(shape) != 2 or shape[1] != spec.k or shape[0] > self._limit or x.dtype != dtype or x.device != device:
            checks.layer_input(x, spec.k, dtype, device, self._limit)  # only to word the error
        tokens, is_compiling = shape[0], torch.compiler.is_compiling()
        if out is None:
            n = self._layer.weight.values.shape[-2]  # with dynamic shapes, Inductor loses the symbol of `spec.n`
            out = torch.empty(tokens, n, dtype=dtype, device=device)
        else:
            self._check_out(out, tokens)
            if tokens and (out is x if is_compiling else _surely_overlap(x, out)):
                raise InputError("out overlaps x, which is still being read when the first results are written.")
        if is_compiling:
            weight, bias, input_scale, workspace = self._layer
            engine.linear(self._engine.key, x, out, *weight.tensors, bias, input_scale, workspace)
        else:
            self._multiply(x, out)
        return out

    def explain(self) -> str:
        """The backend that was chosen, what it runs for each number of tokens, and why the others were not."""
        return self._choice.explain([*self._multiply.describe(), f"workspace: {self.workspace_bytes:,} bytes"])

    def _quantized_input(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Rounded | None:
        """For a kernel that would round an x of this kind. None if the layer wants x as it is."""
        spec = self._spec
        if shape[1:] != (spec.k,) or shape[0] > self._limit or dtype != self.dtype or device != self.device:
            raise InputError(
                f"round_for takes up to {self._limit:,} rows of {spec.k} in {checks.dtype_name(self.dtype)} on "
                f"{self.device}, and the result is {list(shape)} in {checks.dtype_name(dtype)} on {device}."
            )
        if torch.compiler.is_compiling() or not shape[0] or not isinstance(self._multiply, TakesRounded):
            return None
        room = self._multiply.quantized_input(shape[0])
        return room and Rounded(self, shape[0], room)

    def _from_rounded(self, x: Rounded, out: torch.Tensor | None) -> torch.Tensor:
        if x.layer is not self or not isinstance(self._multiply, TakesRounded):
            raise InputError("x was rounded for another layer; give this one as round_for.")
        if out is None:
            out = torch.empty(x.tokens, self._spec.n, dtype=self.dtype, device=self.device)
        else:
            self._check_out(out, x.tokens)
        self._multiply.from_rounded(x.room, out)
        return out

    def _check_out(self, out: torch.Tensor, tokens: int) -> None:
        shape = tokens, self._spec.n
        if not isinstance(out, torch.Tensor) or (out.shape, out.dtype, out.device) != (shape, self.dtype, self.device):
            checks.tensor("out", out, shape, (self.dtype,), self.device)
        checks.separate_rows("out", out)


def _surely_overlap(x: torch.Tensor, out: torch.Tensor) -> bool:
    """Strided rows may lie between each other. Where their strides differ, only the same start counts."""
    distance = out.data_ptr() - x.data_ptr()
    if x.is_contiguous() and out.is_contiguous():
        return -out.nbytes < distance < x.nbytes
    if not x.stride(0) or x.stride() != out.stride():
        return not distance
    rows, columns = divmod(distance // x.itemsize, x.stride(0))  # where out starts, in x's grid
    meets_this_row, meets_next_row = columns < x.shape[1], columns + out.shape[1] > x.stride(0)
    return (meets_this_row and abs(rows) < len(x)) or (meets_next_row and abs(rows + 1) < len(x))


def _spec_of(weight: Weight, dtype: torch.dtype, fp8_inputs: bool, batch_invariant: bool) -> LinearSpec:
    if not isinstance(weight, Weight):
        raise InputError(f"weight is {checks.a_type(weight)}; it must be a Weight, such as Weight.dense(matrix).")
    if len(weight.shape) != 2:
        raise InputError(f"weight has shape {list(weight.shape)}, with an axis of experts; a Linear takes [n, k].")
    n, k = weight.shape
    return LinearSpec(n=n, k=k, dtype=dtype, batch_invariant=batch_invariant, **format_of(weight, fp8_inputs))


def static_scale(
    name: str, scale: float | torch.Tensor | None, fp8_inputs: bool, device: torch.device
) -> torch.Tensor | None:
    if scale is None:
        return None
    if not fp8_inputs:
        raise InputError(f"{name} is given, but without fp8_inputs=True x is never rounded; make the two agree.")
    if not isinstance(scale, torch.Tensor):
        checks.number(name, scale, torch.finfo(torch.float32).tiny)
    return single_scale(name, scale, device)
