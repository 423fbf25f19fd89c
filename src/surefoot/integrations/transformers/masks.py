"""Turns Transformers' description of a mask into a `Batch`, or refuses it."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor
from transformers import masking_utils

from surefoot.devices import is_capturing
from surefoot.errors import InputError
from surefoot.integrations.transformers.visibility import Visibility
from surefoot.ops.attention.exports import AttentionSpec, Batch, PagedAttention

MaskFunction = Callable[..., Any]

ADVICE = "Load the model with another attn_implementation."
_USED_AS_TENSOR = f"This model computes with its attention mask itself, so Surefoot cannot serve it. {ADVICE}"
_NOT_EXPRESSIBLE = (
    "In this mask, a query's keys are not one run that includes its own and starts at the first key or at the edge of "
    "the layer's window. Surefoot does not support packed sequences, chunked attention past its first chunk, or an "
    f"image or a prefix that reaches back past the window. {ADVICE}"
)
# Only their code matters, which is the same for every window.
_SLIDING = masking_utils.sliding_window_causal_mask_function(1)
_WINDOW_OVERLAY = masking_utils.sliding_window_overlay(1)


class _UsedAsTensorError(InputError, AttributeError):
    """Also an AttributeError, so that code which only probes a mask with hasattr goes on."""


class Mask:
    """What a model's layers get in place of a mask tensor. Each row of the dense cache is one request's one page."""

    ndim = 4  # so that models hand it on, as they would a finished mask

    def __init__(
        self,
        starts: Tensor,
        lengths: Tensor,
        queries: int,
        causal: bool,
        window: int | None,
        visibility: Visibility | None = None,
    ) -> None:
        """``starts`` and ``lengths`` place each request's keys in its row. Every request has ``queries`` queries.

        ``visibility`` is for a mask that had to be evaluated. Only a layer can tell whether that one is served.
        """
        self.requests, self.queries, self.causal = starts.shape[0], queries, causal
        self._window, self._visibility = window, visibility
        rows = torch.arange(self.requests + 1, dtype=torch.int32, device=starts.device)
        # A last token has no later keys.
        stops = None if visibility is None or queries == 1 else visibility.stops.flatten().int()
        self.batch = Batch(
            rows * queries,
            lengths.int(),
            rows[:-1, None],
            kv_starts=starts.int(),
            key_stops=stops,
            max_query_len=queries,
        )
        self.plans: dict[tuple[AttentionSpec, torch.device], PagedAttention] = {}  # shared by the step's layers

    @classmethod
    def whole(cls, query: Tensor, key: Tensor, causal: bool, window: int | None) -> "Mask":
        """For a layer that was given no mask: every slot holds a key."""
        starts = query.new_zeros(query.shape[0], dtype=torch.int32)
        return cls(starts, starts + key.shape[2], query.shape[2], causal, window)

    def window_in(self, layer_window: int | None) -> int | None:
        """Beside an image, Gemma's window is hidden in the mask function, and only the layer names it."""
        return self._window if self._window or self._visibility is None else layer_window

    def require_served_by(self, window: int | None) -> None:
        if self._visibility is not None:
            _require(self._visibility.is_served_by(window), _NOT_EXPRESSIBLE)

    def to(self, *_: object, **__: object) -> "Mask":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        raise _UsedAsTensorError(_USED_AS_TENSOR)

    def __getitem__(self, index: object) -> "Mask":
        """Only ``[:, :, -n:, :]``. Gemma 4 runs its layers that share K and V on the last tokens alone."""
        if not _keeps_the_last_queries(index):
            raise InputError(_USED_AS_TENSOR)
        first = index[2].start
        if not first or -first >= self.queries:
            return self
        assert self.batch.kv_starts is not None
        visibility = None if self._visibility is None else self._visibility.of_last(-first)
        return Mask(self.batch.kv_starts, self.batch.seq_lens, -first, self.causal, self._window, visibility)

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise InputError(_USED_AS_TENSOR)


def _keeps_the_last_queries(index: object) -> TypeGuard[tuple[slice, ...]]:
    if not isinstance(index, tuple) or len(index) != 4 or not all(isinstance(part, slice) for part in index):
        return False
    starts = [part.start for part in index]
    first = starts.pop(2)
    to_the_end = all(part.stop is None and part.step is None for part in index)
    return to_the_end and all(start is None for start in starts) and isinstance(first, int) and first <= 0


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: object,
) -> Mask:
    """Transformers' mask interface. Offsets place the queries and the cache's first slot in the whole sequence."""
    if isinstance(attention_mask, Mask):  # `generate` builds it ahead for a static cache
        return attention_mask
    causal = mask_function is not masking_utils.bidirectional_mask_function
    starts = torch.zeros(batch_size, dtype=torch.int64, device=device)
    stops = starts + (q_offset + q_length - kv_offset if causal else kv_length)
    slots = torch.arange(kv_length, device=device)

    real = None
    if attention_mask is not None:
        real = attention_mask[:, kv_offset : kv_offset + kv_length]
        real = torch.nn.functional.pad(real, (0, kv_length - real.shape[1]))
        starts, ends = _run_of(real & (slots < stops[:, None]), slots, stops)
        # Under a causal mask, padding on the right is seen by padding alone.
        stops = stops if causal else ends

    if not causal or _is_plain_causal(mask_function, local_size):
        return Mask(starts, stops - starts, q_length, causal, local_size if causal else None)

    def evaluate(first: int, count: int) -> Tensor:
        sizes = {"batch_size": batch_size, "q_length": count, "kv_length": kv_length, "device": device}
        offsets = {"q_offset": q_offset + first, "kv_offset": kv_offset}
        visible: Tensor = masking_utils.sdpa_mask(
            **sizes, **offsets, mask_function=mask_function, use_vmap=use_vmap, allow_is_causal_skip=False
        )
        return visible[:, 0]

    # Only bidirectional masks come with this option. Their size leaves out the query's own key.
    window = local_size + 1 if local_size and allow_is_bidirectional_skip is not None else local_size
    real = torch.ones(batch_size, kv_length, dtype=torch.bool, device=device) if real is None else real
    own_slots = torch.arange(q_length, device=device) + (q_offset - kv_offset)
    return Mask(starts, stops - starts, q_length, True, window, Visibility.of(evaluate, real, starts, own_slots))


def _run_of(real: Tensor, slots: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
    """Where each row's real tokens start and end. A row with none gets its entry of ``stops`` for both."""
    starts = torch.where(real, slots, stops[:, None]).amin(1)
    ends = starts + real.sum(1)
    _require(
        (real == ((slots >= starts[:, None]) & (slots < ends[:, None]))).all(),
        "attention_mask has a gap between real tokens. Pad on the left to generate, and on one side only.",
    )
    return starts, ends


def _is_plain_causal(function: MaskFunction, window: int | None) -> bool:
    """Recognises the two usual masks without evaluating them. Transformers builds the sliding one from closures."""
    if window is None:
        return function is masking_utils.causal_mask_function
    if torch.compiler.is_compiling() or getattr(function, "__code__", None) is not _SLIDING.__code__:
        return False
    parts = _captured(function)
    return (
        len(parts) == 2
        and parts[1] is masking_utils.causal_mask_function
        and getattr(parts[0], "__code__", None) is _WINDOW_OVERLAY.__code__
        and _captured(parts[0]) == window
    )


def _captured(function: Any) -> Any:
    return function.__closure__[0].cell_contents


def _require(condition: Tensor, message: str) -> None:
    if torch.compiler.is_compiling() or is_capturing(condition.device):
        # A graph cannot wait for the answer, but it can stop the run. On a GPU that takes at most 254 characters.
        torch._assert_async(condition, message.partition(". ")[0])
    elif not condition:
        raise InputError(message)
