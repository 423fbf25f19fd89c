"""Random inputs for the fuzzers. A block's number decides the kernels, and a case's own seed all the rest."""

import random
from contextlib import contextmanager
from dataclasses import replace

import torch

import surefoot as sf
from surefoot.devices import GPUS
from surefoot.ops.attention.backends import BACKENDS
from surefoot.ops.attention.batch import OffsetBatch
from tests.attention.scenario import Scenario, least_size
from tests.support import DEVICE, HALF, HAS_GPU, HAS_HOPPER, floats


@contextmanager
def seeded(seed):
    torch.manual_seed(seed)
    try:
        yield random.Random(seed)
    except BaseException as error:
        error.add_note(f"in case {seed}")
        raise
    torch.cuda.empty_cache()  # blocks run side by side


def spread(dice, most):
    """From 0 to ``most``, mostly small, and often next to a power of two."""
    value = int((most + 1) ** dice.random())
    return min(most, (1 << value.bit_length()) + dice.randint(-1, 1)) if dice.random() < 0.3 else value - 1


def attention_kind(block):
    dice = random.Random(f"attention {block}")
    is_common = dice.random() < 0.65  # and so within the reach of the `hopper` backend
    kind = {
        "dtype": dice.choice([HALF, torch.float16] + [torch.float32] * (not is_common)),
        "kv_dtype": dice.choice([None, None, None, torch.float8_e4m3fn, torch.float8_e5m2]),
        "dim": dice.choice([64, 80, 96, 128, 128, 192, 256, 512] if is_common else [24, 64, 72, 96, 128, 192, 512]),
        "page_size": dice.choice([1, 16, 16, 32, 48, 256, None] if is_common else [1, 5, 16, 24, None]),
        "group": dice.choice([1, 2, 3, 4, 4, 7, 8, 16, 33, 71]),
        "softcap": dice.random() < 0.25,
        "alibi": dice.random() < 0.2,
        "batch_invariant": dice.random() < 0.3,
    }
    if not is_common and dice.random() < 0.5:
        dim, v_dim = dice.choice([(576, 512), (576, 512), (320, 256), (192, 128), (40, 24), (64, 96)])
        kind |= {"dim": dim, "v_dim": v_dim, "latent": v_dim < dim and dice.random() < 0.6}
    return kind


def key_stops_for(dice, requests):
    """Runs of tokens that share a stop, which lies at their end as an image's does, or anywhere."""
    stops = []
    for queries, keys in requests:
        position = keys - queries
        while position < keys:
            length = min(1 + spread(dice, 300), keys - position)
            position += length
            stops += [dice.choice([0, position, position, dice.randint(0, keys + 9)])] * length
    return stops


def attention_case(dice, *, group, softcap, alibi, **kind):
    kv_heads = dice.choice([1, 2, 3, 8] if HAS_GPU and group <= 8 else [1, 2] if group <= 16 else [1])
    count = spread(dice, 48 if HAS_GPU else 4) + (dice.random() < 0.9)
    most_keys = (16_000 if HAS_GPU else 600) // max(1, count // 4)
    most_queries = dice.choice([1, 5, (1200 if HAS_GPU else 100) // group + 1])
    requests = [(spread(dice, most_queries) + (dice.random() < 0.9), spread(dice, most_keys)) for _ in range(count)]
    requests = [(queries, keys + queries * (dice.random() < 0.9)) for queries, keys in requests]

    heads, options = kv_heads * group, {"causal": dice.random() < 0.8}
    for name, is_given, value in (
        ("window", options["causal"] and dice.random() < 0.35, 1 + spread(dice, 2000)),
        ("scale", dice.random() < 0.3, dice.uniform(-1, 2) * kind["dim"] ** -0.5),
        ("sinks", dice.random() < 0.3, 2 * torch.randn(heads, device=DEVICE)),
        ("softcap", softcap, dice.choice([1.5, 30.0, 50.0])),
        ("alibi_slopes", alibi, 0.002 * torch.rand(heads, device=DEVICE)),
        ("scales", dice.random() < 0.4, [dice.choice([0.5, 2.0, floats([0.25])]) for _ in "kv"]),
        ("kv_starts", count and dice.random() < 0.4, [spread(dice, 70) for _ in requests]),
        ("key_stops", dice.random() < 0.3, key_stops_for(dice, requests)),
        ("padding", dice.random() < 0.3, 1 + spread(dice, 40)),
    ):
        if is_given:
            options[name] = value
    case = Scenario(requests, heads=(heads, kv_heads), **kind, **options)
    case.batch = replace(case.batch, max_query_len=dice.choice([None, 1, max([0, *(n for n, _ in requests)]), 9999]))
    return case


def attention_backend(dice, case):
    is_covered = HAS_HOPPER and not BACKENDS["hopper"].fit(case.spec(), GPUS["h100"]).unsupported_reason
    is_quick = len(case.q) <= 100 or not case.batch_invariant  # in which mode PyTorch takes one token at a time
    return dice.choice(["triton"] * 3 + ["torch"] * is_quick + ["hopper"] * 6 * is_covered)


def limits_for(dice, case):
    sizes = {
        "max_requests": max(1, len(case.requests)) + dice.choice([0, 0, 200]),
        "max_tokens": max(1, len(case.q)) + dice.choice([0, 0, 3000]),
    }
    if dice.random() < 0.3:
        sizes["max_workspace_bytes"] = least_size(case.spec(), DEVICE, **sizes) + spread(dice, 1 << 24)
    return sf.Limits(**sizes)


def layer_options(case):
    return {name: case.options[name] for name in ("scale", "sinks", "alibi_slopes") if name in case.options}


def sampling_kind(block):
    dice = random.Random(f"sampling {block}")
    small = [1, 2, 127, 129, 1000, 2049]
    vocab = dice.choice([*small, 9000, 32_000, 32_000, 50_257, 128_256, 151_936, 262_208] if HAS_GPU else small)
    return vocab, dice.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])


def in_one_call(case, q, cache, backend, ends, offsets):
    """As FlashAttention's calls do it: the lengths are ``ends - offsets``, and the table is part of a wider one."""
    batch = case.batch
    table = batch.block_table.repeat(1, 2)[:, : batch.block_table.shape[1]]
    extras = {"kv_starts": batch.kv_starts, "max_query_len": batch.max_query_len, "key_offsets": offsets}
    batch = OffsetBatch(batch.cu_seqlens_q, ends, table, key_stops=batch.key_stops, **extras)
    options = case.options | layer_options(case) | {"batch_invariant": case.batch_invariant, "backend": backend}
    return sf.paged_attention(q, cache, batch, return_lse=True, **options)
