"""GPU kernels for LLM serving: linear layers, experts, norms, paged attention and token sampling.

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
    "Experts",
    "GatedActivation",
    "InputError",
    "KVCache",
    "Limits",
    "Linear",
    "Logprobs",
    "PagedAttention",
    "RMSNorm",
    "Rope",
    "Sampler",
    "SettingsError",
    "SurefootError",
    "Verified",
    "Weight",
    "WorkspaceError",
    "autotune",
    "filter_logits",
    "logprobs",
    "merge_attention",
    "paged_attention",
    "route",
    "sample",
    "stats",
    "verify_draft",
    "workspace_bytes",
]

if TYPE_CHECKING:
    from surefoot.autotuner.decorator import autotune
    from surefoot.ops.attention.api.cache import KVCache
    from surefoot.ops.attention.api.merge import merge_attention
    from surefoot.ops.attention.api.one_call import paged_attention
    from surefoot.ops.attention.api.server import PagedAttention
    from surefoot.ops.attention.backends.workspace import workspace_bytes
    from surefoot.ops.attention.batch import Batch
    from surefoot.ops.attention.spec import AttentionSpec
    from surefoot.ops.elementwise.api.activation import GatedActivation
    from surefoot.ops.elementwise.api.norm import RMSNorm
    from surefoot.ops.elementwise.api.rope import Rope
    from surefoot.ops.limits import Limits
    from surefoot.ops.linear.api.layer import Linear
    from surefoot.ops.linear.weight import Weight
    from surefoot.ops.moe.api.layer import Experts
    from surefoot.ops.moe.api.routing import route
    from surefoot.ops.sampling.api.functions import filter_logits, logprobs, sample, verify_draft
    from surefoot.ops.sampling.api.server import Sampler
    from surefoot.ops.sampling.results import Logprobs, Verified
    from surefoot.runtime.loader import stats
else:
    # Imported on first use, so that compiler processes and `surefoot --help` do not wait for PyTorch.
    _HOMES = {
        "AttentionSpec": "ops.attention.spec",
        "Batch": "ops.attention.batch",
        "Experts": "ops.moe.api.layer",
        "GatedActivation": "ops.elementwise.api.activation",
        "KVCache": "ops.attention.api.cache",
        "Limits": "ops.limits",
        "Linear": "ops.linear.api.layer",
        "Logprobs": "ops.sampling.results",
        "PagedAttention": "ops.attention.api.server",
        "RMSNorm": "ops.elementwise.api.norm",
        "Rope": "ops.elementwise.api.rope",
        "Sampler": "ops.sampling.api.server",
        "Verified": "ops.sampling.results",
        "Weight": "ops.linear.weight",
        "autotune": "autotuner.decorator",
        "filter_logits": "ops.sampling.api.functions",
        "logprobs": "ops.sampling.api.functions",
        "merge_attention": "ops.attention.api.merge",
        "paged_attention": "ops.attention.api.one_call",
        "route": "ops.moe.api.routing",
        "sample": "ops.sampling.api.functions",
        "stats": "runtime.loader",
        "verify_draft": "ops.sampling.api.functions",
        "workspace_bytes": "ops.attention.backends.workspace",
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
