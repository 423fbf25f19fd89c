"""Surefoot's attention in Transformers: call `register`, then load a model with ``attn_implementation="surefoot"``."""

from transformers import AttentionInterface, AttentionMaskInterface

from surefoot.integrations.transformers.attention import attention_forward
from surefoot.integrations.transformers.masks import describe_mask

__all__ = ["register"]

NAME = "surefoot"


def register() -> None:
    """Make ``attn_implementation="surefoot"`` available. No model changes unless it asks for that."""
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, describe_mask)  # without one, Transformers drops padding silently
