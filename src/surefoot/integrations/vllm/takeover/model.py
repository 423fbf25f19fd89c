"""Walks a model that vLLM has just built: first module by module, then across the modules of the blocks it knows."""

from typing import Any

from torch import nn
from vllm.config import CompilationMode
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import PPMissingLayer

from surefoot.integrations.vllm.layer import SurefootImpl
from surefoot.integrations.vllm.mla import MlaImpl
from surefoot.integrations.vllm.takeover import (
    blocks,
    experts,
    latent,
    linear,
    mamba,
    recognition,
    routing,
    small,
    towers,
)
from surefoot.integrations.vllm.takeover.report import Report, Verdict


def take_over(model: nn.Module, vllm_config: Any) -> Report:
    report, is_compiled = Report(), vllm_config.compilation_config.mode != CompilationMode.NONE
    first_names = {module: name for name, module in model.named_modules()}
    for name, module in model.named_modules(remove_duplicate=False):  # layers may share an activation
        if isinstance(module, PPMissingLayer):
            continue
        if isinstance(module, (LinearBase, VocabParallelEmbedding)):
            if name == first_names[module]:  # a gate and shared experts are also children of the experts' runner
                _take_linear(name, module, vllm_config, report)
        elif isinstance(module, AttentionLayerBase):
            if isinstance(getattr(module, "impl", None), (SurefootImpl, MlaImpl)):
                report.served["attention layers"] += 1
                if isinstance(module.impl, MlaImpl) and latent.take_over(module, vllm_config):
                    report.served["MLA's products with the latent"] += 1
            else:
                is_mamba = isinstance(module, MambaMixer2)
                report.leave(
                    name, f"it has no kernel for this {type(module).__name__}", may_use_flashinfer=not is_mamba
                )
                report.has_mamba |= is_mamba
                if is_mamba and not is_compiled:
                    mamba.shorten_norm(module.norm)
        elif isinstance(module, MMEncoderAttention):
            if reason := towers.take_over(module, vllm_config):
                report.leave(name, reason)
            else:
                report.served["attention layers of towers"] += 1
        elif hasattr(module, "routed_experts") and hasattr(module, "router"):
            _take_experts(name, module, model.get_submodule(name.rpartition(".")[0]), vllm_config, report)
        elif isinstance(module, MultiHeadLatentAttentionWrapper) and module.rotary_emb and not module.is_sparse:
            _take_small(f"{name}'s RoPE", module.rotary_emb, "RoPEs of MLA", is_compiled, report)
        elif isinstance(module, CustomOp) and (kind := small.kind_of(module)):
            _take_small(name, module, kind, is_compiled, report)
    if not is_compiled:
        _fuse(model, report, hands_over=vllm_config.lora_config is None)  # LoRA's products read the unrounded x
    return report


def _take_linear(name: str, layer: Any, vllm_config: Any, report: Report) -> None:
    """An embedding is multiplied only where it is the LM head too."""
    verdict = getattr(layer, "surefoot_verdict", None)
    reason = verdict.reason if verdict else linear.take_over(layer, vllm_config)
    if not isinstance(layer, (LinearBase, ParallelLMHead)):
        return
    passed_over = routing.keep_prebuilt(layer)
    if reason or passed_over:
        report.leave(name, reason or str(passed_over), may_use_flashinfer=not passed_over)
    else:
        report.served[f"{_format(verdict, linear.is_fp8(layer))}linear layers"] += 1


def _take_experts(name: str, runner: Any, block: Any, vllm_config: Any, report: Report) -> None:
    verdict = getattr(layer := runner.routed_experts, "surefoot_verdict", None)
    if reason := verdict.reason if verdict else experts.take_over(layer, block, vllm_config):
        report.leave(name, reason, may_use_flashinfer=True)
        return
    report.served[f"{_format(verdict, experts.is_fp8(layer))}layers of experts"] += 1
    if reason := routing.take_over(runner):
        report.leave(f"{name}'s routing", reason)
    else:
        report.served["routers"] += 1
        routing.shorten_gate(runner, block)


def _format(verdict: Verdict | None, is_fp8: bool) -> str:
    return f"{verdict.format} " if verdict else "fp8 " * is_fp8


def _take_small(name: str, module: Any, kind: str, is_compiled: bool, report: Report) -> None:
    if reason := "torch.compile fuses it with its neighbours" if is_compiled else small.take_over(module):
        report.leave(name, reason)
    else:
        report.served[kind] += 1


def _fuse(model: nn.Module, report: Report, hands_over: bool) -> None:
    """Children come before their parents."""
    for name, module in reversed(list(model.named_modules())):
        if recognition.has_attention(module):
            if block := recognition.attention_block(module):
                module.forward = block
                report.fused["RoPE with the heads' norms and the cache write"] += 1
            elif recognition.takes_positions(module):
                report.leave(f"{name}'s RoPE", "its steps are not those that the fused kernel takes")
        elif activation := recognition.activation_of_gated_mlp(module):
            module.forward = mlp = blocks.GatedMlp(module, activation, hands_over)
            if mlp.feeds is not None:
                report.fused["activations with the rounding to fp8"] += 1
        elif inner := [child.forward for child in module.children() if isinstance(child.forward, blocks.Block)]:
            if hands_over and any(linear.rounds(each.first) for each in inner):
                _let_norms_round(module, report)
            if recognition.is_transformers_layer(module):
                module.forward = blocks.TransformersLayer(module)
                report.fused["residual adds with norms"] += 1


def _let_norms_round(layer: nn.Module, report: Report) -> None:
    for norm, reader in recognition.norms_that_only_feed_a_block(layer):
        if linear.rounds(reader.first):
            small.ours(norm).feeds = reader.first
            report.fused["norms with the rounding to fp8"] += 1
