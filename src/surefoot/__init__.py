"""GPU kernels for LLM serving: paged attention and token sampling.

The public names are those below, ``surefoot.integrations.transformers.register``, and ``__all__`` of the modules in
``surefoot.compat``. All others are private.
"""

import importlib
from typing import TYPE_CHECKING

from surefoot.errors import BundleError, InputError, SettingsError, SurefootError, WorkspaceError

__version__ = "0.1.0"

__all__ = [
    "AttentionSpec",
    "Batch",
    "BundleError",
    "InputError",
    "KVCache",
    "Limits",
    "Logprobs",
    "PagedAttention",
    "Sampler",
    "SettingsError",
    "SurefootError",
    "Verified",
    "WorkspaceError",
    "autotune",
    "filter_logits",
    "logprobs",
    "merge_attention",
    "paged_attention",
    "sample",
    "stats",
    "verify_draft",
    "workspace_bytes",
]

if TYPE_CHECKING:
    from surefoot.attention.batch import Batch
    from surefoot.attention.cache import KVCache
    from surefoot.attention.merge import merge_attention
    from surefoot.attention.one_call import paged_attention
    from surefoot.attention.server import PagedAttention
    from surefoot.attention.spec import AttentionSpec, Limits
    from surefoot.attention.workspace import workspace_bytes
    from surefoot.runtime.loader import stats
    from surefoot.sampling.results import Logprobs, Verified
    from surefoot.sampling.sampler import Sampler, filter_logits, logprobs, sample, verify_draft
    from surefoot.tuning.decorator import autotune
else:
    # Imported on first use, so that compiler processes and `surefoot --help` do not wait for PyTorch.
    _HOMES = {
        "AttentionSpec": "attention.spec",
        "Batch": "attention.batch",
        "KVCache": "attention.cache",
        "Limits": "attention.spec",
        "Logprobs": "sampling.results",
        "PagedAttention": "attention.server",
        "Sampler": "sampling.sampler",
        "Verified": "sampling.results",
        "autotune": "tuning.decorator",
        "filter_logits": "sampling.sampler",
        "logprobs": "sampling.sampler",
        "merge_attention": "attention.merge",
        "paged_attention": "attention.one_call",
        "sample": "sampling.sampler",
        "stats": "runtime.loader",
        "verify_draft": "sampling.sampler",
        "workspace_bytes": "attention.workspace",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'surefoot' has no attribute {name!r}")
        # All at once: a name first met while torch.compile traces must not register operators there and then.
        for public, home in _HOMES.items():
            globals()[public] = getattr(importlib.import_module(f"surefoot.{home}"), public)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
