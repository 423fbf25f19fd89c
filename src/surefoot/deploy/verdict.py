"""Whether the vLLM plugin serves a model, as far as its config shows."""

from dataclasses import dataclass
from typing import Literal

from surefoot import checks
from surefoot.deploy.errors import CannotTellError, NotServedError
from surefoot.ops.model import Model


@dataclass(frozen=True)
class Verdict:
    """The types are known only for a model that is served."""

    verdict: Literal["served", "not served", "cannot tell"]
    reason: str
    dtype: str | None = None
    dtype_source: str | None = None
    kv_dtype: str | None = None
    kv_dtype_source: str | None = None
    vllm_flags: tuple[str, ...] = ()  # no model needs any, but scripts read this key of the JSON


def served(model: Model) -> Verdict:
    dtype, kv_dtype = checks.dtype_name(model.dtype), checks.dtype_name(model.kv_dtype or model.dtype)
    reason = f"It runs in {dtype} ({model.dtype_source}), with a {kv_dtype} KV cache ({model.kv_dtype_source})."
    return Verdict("served", reason, dtype, model.dtype_source, kv_dtype, model.kv_dtype_source)


def refused(error: NotServedError | CannotTellError) -> Verdict:
    return Verdict("not served" if isinstance(error, NotServedError) else "cannot tell", str(error))
