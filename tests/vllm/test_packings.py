"""SmolLM2's matrices, packed by each format's own library: we read what that library reads. No engine starts."""

import copy
import functools
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

from surefoot.integrations.vllm.takeover.packed import layouts
from surefoot.ops.linear.exports import packed_alike
from tests.vllm import checkpoints, packers

pytestmark = [pytest.mark.hub, checkpoints.NEEDS_4_BITS]

#: Two roundings in float32, which the libraries make in another order.
NVFP4_ERROR = {"rtol": 2**-22, "atol": 0}
WHOLE_ROWS = {"strategy": "channel", "group_size": None}


@functools.cache
def smollm2():
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoints.SMOLLM, num_hidden_layers=1)


def matrices():
    """``[576, 1536]``, which every group divides. Two stand for experts."""
    mlp = smollm2().model.layers[0].mlp
    return mlp.down_proj.weight.detach().float(), mlp.up_proj.weight.detach().float().T.contiguous()


def read(layout, tensors, *heights):
    return layout.read(*(tensors[name].contiguous().clone() for name in layout.names if name in tensors), *heights)


def assert_reads(layout, packer, *heights, rtol=0, atol=0):
    packed, meant = zip(*map(packer.pack, matrices()), strict=True)
    assert (meant[0] - matrices()[0]).norm() < 0.3 * matrices()[0].norm()  # so the library was used rightly
    torch.testing.assert_close(read(layout, packed[0], *heights).dequantize(), meant[0], rtol=rtol, atol=atol)
    stacked = {name: torch.stack([each[name] for each in packed]) for name in packed[0]}
    torch.testing.assert_close(read(layout, stacked, *heights).dequantize(), torch.stack(meant), rtol=rtol, atol=atol)


@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM"])
@pytest.mark.parametrize("groups", [*({"group_size": size} for size in (32, 64, 128)), WHOLE_ROWS], ids=str)
def test_compressed_tensors_int4(preset, groups):
    assert_reads(layouts.COMPRESSED_INT4, packers.compressed_tensors(preset, **groups))


def test_compressed_tensors_fp4():
    assert_reads(layouts.COMPRESSED_NVFP4, packers.compressed_tensors("NVFP4"), [576], **NVFP4_ERROR)
    assert_reads(layouts.COMPRESSED_MXFP4, packers.compressed_tensors("MXFP4A16"))


@pytest.mark.parametrize("group", [32, 64, 128, -1])
def test_awq_and_gptq(group, monkeypatch):
    monkeypatch.setattr(layouts, "_BYTES_AT_ONCE", 100_000)  # several parts, the last one short
    assert_reads(layouts.AWQ, packers.awq(group))
    assert_reads(layouts.GPTQ, packers.gptq(group))


def test_awq_as_vllm_regroups_it_for_a_cut_through_a_group(monkeypatch):
    from vllm.model_executor.layers.quantization import moe_wna16

    monkeypatch.setattr(moe_wna16, "get_tp_group", lambda: SimpleNamespace(device="cpu"))
    monkeypatch.setattr(moe_wna16, "get_tensor_model_parallel_rank", lambda: 0)
    layer = SimpleNamespace(
        quant_config=SimpleNamespace(has_zp=True, linear_quant_method="awq", weight_bits=4),
        moe_config=SimpleNamespace(tp_size=1),
        intermediate_size_per_partition=1536,
        group_size_div_factor=2,
    )
    load = moe_wna16.MoeWNA16Method.get_weight_loader(layer, lambda into, tensor, *_, **__: into[0].copy_(tensor))
    tensors, meant = packers.awq(128).pack(matrices()[0])
    loaded = {"qweight": torch.empty(1, 576, 768).byte(), "qzeros": torch.empty(1, 288, 24).byte()}
    loaded["scales"] = torch.empty(1, 576, 24).half()
    for name, tensor in tensors.items():
        load(loaded[name], tensor.contiguous(), f"w2_{name}", "w2", 0)
    assert torch.equal(read(layouts.REGROUPED, loaded).dequantize()[0], meant)


def test_gpt_oss():
    tensors, meant = packers.gpt_oss(torch.stack(matrices()))
    assert (meant - torch.stack(matrices())).norm() < 0.3 * meant.norm()
    assert torch.equal(layouts.PLAIN_MXFP4.read(tensors["blocks"].flatten(2), tensors["scales"]).dequantize(), meant.mT)


def test_a_checkpoint_that_modelopt_exports(tmp_path):
    pytest.importorskip("modelopt")
    smollm2().save_pretrained(tmp_path / "source")
    checkpoints.modelopt_nvfp4(tmp_path / "source", tmp_path, None)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    names = [name.removesuffix("weight_scale_2") for name in tensors if name.endswith("weight_scale_2")]
    assert len(names) == 7
    for name in names:
        own = [tensors[name + each] for each in layouts.MODELOPT_NVFP4.names]
        ours, source = layouts.MODELOPT_NVFP4.read(*own, [len(own[0])]), smollm2().get_parameter(name + "weight")
        torch.testing.assert_close(ours.dequantize(), packers.modelopt_meaning(*own), **NVFP4_ERROR)
        assert (ours.dequantize() - source).norm() < 0.15 * source.norm()


@pytest.mark.parametrize(
    ("preset", "layout"), [("W4A16_ASYM", layouts.COMPRESSED_INT4), ("NVFP4A16", layouts.COMPRESSED_NVFP4)]
)
def test_a_checkpoint_that_compressed_tensors_writes(tmp_path, preset, layout):
    """That library unpacks to bfloat16, with up to two roundings."""
    meant = checkpoints.compressed_tensors_4_bit(copy.deepcopy(smollm2()), tmp_path, preset)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    names = [name.removesuffix("weight_packed") for name in tensors if name.endswith("weight_packed")]
    assert len(names) == 7
    for name in names:
        own, source = {each: tensors[name + each] for each in layout.names}, smollm2().get_parameter(name + "weight")
        ours = read(layout, own, *[[len(source)]] * (layout.format == layouts.NVFP4)).dequantize()
        torch.testing.assert_close(ours, meant.get_parameter(name + "weight").float(), rtol=2**-7, atol=0)
        assert (ours - source).norm() < 0.15 * source.norm()


@pytest.mark.parametrize(("layout", "second"), [(layouts.MODELOPT_NVFP4, 2), (layouts.COMPRESSED_NVFP4, 0.5)])
def test_fused_matrices_keep_their_own_global_scales(layout, second):
    tensors, _ = packers.compressed_tensors("NVFP4").pack(matrices()[0])
    codes, scales = (torch.cat([tensors[name]] * 2) for name in ("weight_packed", "weight_scale"))
    gate, up = layout.read(codes, scales, torch.tensor([1.0, second]), [576, 576]).dequantize().chunk(2)
    assert gate.any()
    assert torch.equal(up, 2 * gate)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("group", [32, 64])
def test_experts_whose_width_is_one_group_get_one_packing(group, dtype):
    packer = packers.compressed_tensors("W4A16_ASYM", group_size=group)
    sides = [packer.pack(matrices()[0][:, :k].contiguous())[0] for k in (256, group)]
    weights = [read(layouts.COMPRESSED_INT4, each | {"weight_scale": each["weight_scale"].to(dtype)}) for each in sides]
    first, second = packed_alike(*weights)
    assert first._stored.packing == second._stored.packing == weights[0]._stored.packing
    assert torch.equal(second.dequantize(), weights[1].dequantize())


def test_vllm_refuses_a_shuffled_g_idx():
    """It drops that tensor as it loads, so we could not tell. If it comes to take them, `methods` must leave them."""
    from vllm.model_executor.layers.quantization import auto_gptq, moe_wna16

    dynamic = {"dynamic": {"+:.*down_proj": {"desc_act": True}}}
    for kind in (auto_gptq.AutoGPTQConfig, moe_wna16.MoeWNA16Config):
        kind.from_config(packers.gptq(128).config)
        for shuffled in ({"desc_act": True}, dynamic):
            with pytest.raises(ValueError, match="activation ordering"):
                kind.from_config(packers.gptq(128).config | shuffled)
