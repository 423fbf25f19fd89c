"""A model's linear layers, norms and activations on Surefoot's operators."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import surefoot as sf
from surefoot.integrations.transformers import layers, probing, register
from surefoot.integrations.transformers.generation import Sampling, generate
from surefoot.integrations.transformers.layers import layer_backends, swap_layers
from surefoot.integrations.transformers.loading import load
from surefoot.integrations.transformers.stepping import Stepper
from surefoot.ops.elementwise.api import engine as elementwise_engine
from tests.integrations.models import left_padded, miniature_config, miniature_pair, save_with_tokenizer
from tests.support import DEVICE, HALF, HAS_GPU

PROMPTS = [[5, 9, 44, 3, 17, 101, 8], [7, 150]]
#: How many linear layers, norms and MLPs are served. There are two blocks, a last norm and the LM head.
SERVED = {
    "llama": (15, 5, 2),
    "qwen3": (15, 9, 2),  # norms of q and k
    "gemma2": (15, 9, 2),  # zero-centred norms, tanh GELU, a tied head
    "gemma3_text": (15, 13, 2),  # norms of a transposed q and k
    "phi3": (9, 5, 2),  # gate and up in one layer
    "gpt_oss": (9, 5, 0),  # biases, and experts that are no linear layers
    "gpt2": (1, 0, 0),  # Conv1D and LayerNorm
}
cpu_only = pytest.mark.skipif(HAS_GPU, reason="on a GPU, float32 and the torch backend stay Transformers'")


@pytest.fixture(autouse=True)
def _without_gradients_and_plainly_registered_afterwards():
    with torch.no_grad():
        yield
    register()


def pair(family, dtype=HALF, **overrides):
    """Norms and biases start as ones and zeros, which would hide a mix-up."""
    stock, ours = miniature_pair(family, **({"intermediate_size": 96} | overrides))
    for weight in stock.parameters():
        if weight.ndim == 1:
            weight.add_(0.2 * torch.randn_like(weight))
    ours.load_state_dict(stock.state_dict())
    for weight in (*stock.parameters(), *ours.parameters()):
        weight.data = weight.to(dtype)  # RoPE's frequencies stay float32, as in a model that is loaded
    return stock, ours


def swapped(model):
    return {name for name, module in model.named_modules() if "forward" in vars(module)}


def counts(model):
    kinds = [type(model.get_submodule(name).forward.operator).__name__ for name in swapped(model)]
    return tuple(map(kinds.count, ("Linear", "RMSNorm", "GatedActivation")))


def logits(model):
    inputs = left_padded(PROMPTS)
    return model(**inputs).logits[inputs["attention_mask"].bool()].double()


def assert_as_exact_as(stock, ours):
    """Twice the stock model's own error against float32. In float32, the bound of the attention's tests."""
    if stock.dtype == torch.float32:
        return torch.testing.assert_close(logits(ours), logits(stock), atol=1e-4, rtol=1e-4)
    exact = logits(copy.deepcopy(stock).float())
    assert (logits(ours) - exact).norm() <= 2 * (logits(stock) - exact).norm()


@cpu_only
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("family", SERVED)
def test_each_family_gives_the_stock_logits(family, dtype, backend, monkeypatch):
    monkeypatch.setenv("SUREFOOT_LINEAR", backend)
    monkeypatch.setenv("SUREFOOT_ELEMENTWISE", backend)
    stock, ours = pair(family, dtype)
    swap_layers(ours)
    assert counts(ours) == SERVED[family]
    assert set(layer_backends(ours).values()) == {backend}
    for name in swapped(ours):
        object.__setattr__(ours.get_submodule(name).forward, "stock", None)  # so no call can go around the operators
    assert_as_exact_as(stock, ours)


def test_weights_are_read_in_place_and_stay_tied():
    _, model = pair("llama", tie_word_embeddings=True)
    addresses = {name: weight.data_ptr() for name, weight in model.state_dict().items()}
    swap_layers(model)
    assert {name: weight.data_ptr() for name, weight in model.state_dict().items()} == addresses
    model.get_input_embeddings().weight[199] = 0
    assert logits(model)[:, 198:].any(0).tolist() == [True, False]
    model.model.norm.weight.zero_()
    assert not logits(model).any()


def test_probing_draws_none_of_pytorch_s_random_numbers():
    _, model = pair("llama")
    state = torch.get_rng_state()
    swap_layers(model)
    assert torch.equal(torch.get_rng_state(), state)


def look_alike(module, formula):
    """Of a class with the same name, and with the same attributes."""
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": formula})
    return module


def rms(x, eps=1e-6):
    return functional.rms_norm(x, x.shape[-1:], eps=eps)


NOT_NORMS = {
    "centred": lambda self, x: self.weight * rms(x - x.mean(-1, keepdim=True)),
    "grouped": lambda self, x: self.weight * rms(x.unflatten(-1, (2, -1))).flatten(-2),
    "eps outside the root": lambda self, x: self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6),
    "another eps": lambda self, x: self.weight * rms(x, 1e-5),
    "squared weight": lambda self, x: self.weight**2 * rms(x),
    "widens its result": lambda self, x: self.weight * rms(x.float()),
    "needs a gate": lambda self, x, gate: self.weight * rms(x * gate),
}


def gated(self, x):
    return self.act_fn(self.gate_proj(x)) * self.up_proj(x)


NOT_MLPS = {
    "clamped": lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=100)) * self.up_proj(x)),
    "up plus one": lambda self, x: self.down_proj(self.act_fn(self.gate_proj(x)) * (self.up_proj(x) + 1)),
    "relu": lambda self, x: self.down_proj(self.gate_proj(x).relu() * self.up_proj(x)),
    "scaled input": lambda self, x: self.down_proj(gated(self, x * 1.01)),
    "scaled result": lambda self, x: self.down_proj(gated(self, x)) * 1.01,
    "residual": lambda self, x: self.down_proj(gated(self, x)) + x,
    "a pair of results": lambda self, x: (self.down_proj(gated(self, x)), None),
}


@pytest.mark.parametrize("formula", NOT_NORMS)
def test_a_look_alike_is_no_norm(formula):
    norm = LlamaRMSNorm(64).half()
    assert probing.as_norm(norm, torch.float16) == (1e-6, False)
    assert probing.as_norm(look_alike(norm, NOT_NORMS[formula]), torch.float16) is None


@pytest.mark.parametrize("formula", NOT_MLPS)
def test_a_look_alike_is_no_gated_mlp(formula):
    assert probing.as_gated_mlp(look_alike(LlamaMLP(miniature_config("llama")), NOT_MLPS[formula])) is None


@pytest.mark.parametrize(
    ("name", "activation"),
    [("silu", "silu"), ("gelu", "gelu"), ("gelu_new", "gelu_tanh"), ("gelu_pytorch_tanh", "gelu_tanh")],
)
def test_the_activation_and_each_layer_s_role_are_found_although_all_have_one_shape(name, activation):
    mlp = LlamaMLP(miniature_config("llama", hidden_act=name))
    assert probing.as_gated_mlp(mlp) == ([mlp.gate_proj, mlp.up_proj], mlp.down_proj, activation)
    look_alike(mlp, lambda self, x: self.up_proj(self.act_fn(self.down_proj(x)) * self.gate_proj(x)))
    assert probing.as_gated_mlp(mlp) == ([mlp.down_proj, mlp.gate_proj], mlp.up_proj, activation)


def test_look_alikes_in_a_model_are_left_alone():
    stock, ours = pair("llama")
    for model in (stock, ours):
        block = model.model.layers[0]
        look_alike(block.input_layernorm, NOT_NORMS["centred"])
        look_alike(block.mlp, NOT_MLPS["up plus one"])
        look_alike(block.self_attn.o_proj, lambda self, x: functional.linear(x, (self.weight * 4).round() / 4))
    swap_layers(ours)
    assert counts(ours) == (14, 4, 1)
    assert not swapped(ours.model.layers[0]) & {"input_layernorm", "mlp", "self_attn.o_proj"}
    assert_as_exact_as(stock, ours)


def test_a_width_that_is_no_multiple_of_16_stays_transformers():
    stock, ours = pair("llama", intermediate_size=72)
    swap_layers(ours)
    assert swapped(ours.model.layers[0].mlp) == {"gate_proj", "up_proj"}
    assert_as_exact_as(stock, ours)


def test_a_weight_of_another_class_or_type_stays_transformers():
    class Quantised(torch.Tensor):
        pass

    _, model = pair("llama")
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight = nn.Parameter(attention.q_proj.weight.as_subclass(Quantised))
    attention.k_proj.float()
    swap_layers(model)
    assert swapped(attention) == {"v_proj", "o_proj"}


def test_a_call_unlike_the_probe_s_goes_to_the_module_s_own_code():
    stock, ours = pair("llama")
    for model in (stock, ours):
        look_alike(model.model.norm, lambda self, x, gate=1: self.weight * rms(x * gate))
    swap_layers(ours)
    assert "model.norm" in swapped(ours)
    x, gate = torch.randn(2, 3, 64, device=DEVICE, dtype=HALF)
    for call in (lambda norm: norm(x, gate), lambda norm: norm(x, gate=gate), lambda norm: norm(x.float())):
        assert torch.equal(call(ours.model.norm), call(stock.model.norm))


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_if_a_kernel_is_missing_no_layer_changes_and_one_warning_says_so(monkeypatch, batch_invariant):
    def missing(*arguments, **options):
        raise sf.BundleError("These kernels are not built.")

    monkeypatch.setattr(layers, "RMSNorm", missing)  # after some linear layers were built
    _, model = pair("llama")
    with pytest.warns(UserWarning, match="stay Transformers'.* These kernels are not built") as caught:
        swap_layers(model, batch_invariant=batch_invariant)
    assert ["not batch-invariant" in str(each.message) for each in caught] == [batch_invariant]
    assert not swapped(model)


def test_a_bundle_that_cannot_be_opened_is_still_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("SUREFOOT_BUNDLE", str(tmp_path / "absent"))
    with pytest.raises(sf.BundleError, match="SUREFOOT_BUNDLE"):
        swap_layers(pair("llama")[1])


def logits_of_the_last(model, prompts):
    """At prefill and at one step of decode."""
    tokens, mask = left_padded(prompts).values()
    stepper = Stepper(model, mask, context=1000)
    return torch.stack([stepper.prefill(tokens)[-1], stepper.step(tokens[:, -1])[-1]])


@cpu_only
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_batch_invariance_reaches_every_linear_layer(batch_invariant):
    _, model = pair("llama")
    swap_layers(model, batch_invariant=batch_invariant)
    linears = [module.forward.operator for module in model.modules() if isinstance(module, nn.Linear)]
    assert ["batch invariance" in each.explain() for each in linears] == [batch_invariant] * 15


def loaded(stock, folder, **options):
    save_with_tokenizer(stock, folder)
    return load(str(folder), torch.device(DEVICE), stock.dtype, **options).model


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_load_changes_layers_only_in_16_bits_on_a_gpu(dtype, tmp_path):
    assert bool(swapped(loaded(pair("llama", dtype)[0], tmp_path))) == (HAS_GPU and dtype == torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", SERVED)
def test_a_loaded_model_runs_on_the_kernels_eagerly_and_in_a_graph(family, dtype, tmp_path):
    stock, _ = pair(family, dtype, **({"num_experts_per_tok": 2} if family == "gpt_oss" else {}))  # no near ties
    ours = loaded(stock, tmp_path)
    assert counts(ours) == SERVED[family]
    assert "torch" not in layer_backends(ours).values()
    assert_as_exact_as(stock, ours)
    run = generate(ours, PROMPTS, Sampling(), max_new_tokens=8)
    assert run.token_ids == generate(ours, PROMPTS, Sampling(), max_new_tokens=8, graphs=False).token_ids
    assert run.graphed or family == "gpt_oss"  # its experts may wait for the GPU


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma3_text"])
def test_with_batch_invariance_a_prompt_s_logits_have_the_same_bits_in_any_batch(family, tmp_path):
    """Wide enough that k would be split for the prompt alone, and with tokens enough for cuBLAS in the batch."""
    stock, _ = pair(family, hidden_size=1024, intermediate_size=4096, initializer_range=0.02)
    ours = loaded(stock, tmp_path, batch_invariant=True)
    others = torch.randint(1, 200, (20, 150)).tolist()
    assert torch.equal(logits_of_the_last(ours, [*others, PROMPTS[0]]), logits_of_the_last(ours, PROMPTS[:1]))


@pytest.mark.gpu
def test_the_torch_backends_leave_transformers_layers_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFOOT_LINEAR", "torch")
    assert list(layer_backends(loaded(pair("llama")[0], tmp_path))) == ["norm", "activation"]
    monkeypatch.setenv("SUREFOOT_ELEMENTWISE", "torch")
    assert not swapped(loaded(pair("llama")[0], tmp_path))


@pytest.mark.gpu
def test_a_host_with_only_attention_and_sampling_kernels_still_generates(tmp_path, monkeypatch, nothing_loaded):
    stock, ours = pair("llama")
    expected = generate(ours, PROMPTS, Sampling(), max_new_tokens=4).token_ids  # loads those kernels
    elementwise_engine.engine_for.cache_clear()
    monkeypatch.setenv("SUREFOOT_COMPILE", "off")
    monkeypatch.setenv("SUREFOOT_CACHE_DIR", str(tmp_path / "empty"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = loaded(stock, tmp_path / "model")
    assert sum("SUREFOOT_COMPILE is off" in str(each.message) for each in caught) == 1
    assert not swapped(model)
    assert generate(model, PROMPTS, Sampling(), max_new_tokens=4).token_ids == expected
