"""The keys that each command's ``--json`` has. Keys may be added; to rename or drop one breaks users' scripts."""

import json

SPEC = "q_heads kv_heads head_dim v_head_dim page_size dtype kv_dtype causal window softcap sinks alibi batch_invariant"
LINEAR = "n k dtype weight_dtype block_scales fp8_inputs batch_invariant packing"
ELEMENTWISE = "operation dtype width kv_dtype"
STALE = "table gpu subject shape"
BUNDLE = {
    "deployments": "family specs vocab target all operators",
    "deployments.operators": "attention sampling linear elementwise",
    "deployments.operators.elementwise": ELEMENTWISE,
    "deployments.operators.linear": LINEAR,
    "deployments.operators.attention": SPEC,
    "deployments.operators.sampling": "vocab dtype",
    "deployments.specs": SPEC,
    "toolchains": "triton ptxas",
    "problems": "kernel reason",
    "stale_tuning": STALE,
}

# By the path to an object, where a list adds nothing to the path. None stands for keys that are data.
KEYS = {
    "generate": {"": "prompt text token_ids"},
    "workspace": {
        "": "bytes attention_bytes sampler_bytes target exact kv_dtype_source attention sampler linear linear_bytes",
        "attention": f"bytes parts layers {SPEC}",
        "attention.parts": "partial_results plan",
        "sampler": "bytes parts layers vocab dtype",
        "sampler.parts": "scratch seeds",
        "linear": f"bytes parts layers {LINEAR}",
        "linear.parts": "partial_results inputs",
    },
    "bundle verify": {"": "ok deployments kernels bytes toolchains problems stale_tuning", **BUNDLE},
    "bundle build": {
        "": "ok deployments kernels bytes toolchains problems stale_tuning added compiled removed wheel",
        **BUNDLE,
    },
    "doctor": {
        "": "ok host settings coverage operations stats problems notes stale_tuning verdict model vllm_start_up",
        "vllm_start_up": "torch_compile sources command",
        "vllm_start_up.sources": "name explanation environment flags",
        "model": "reason dtype dtype_source kv_dtype kv_dtype_source vllm_flags",
        "stale_tuning": STALE,
        "host": "gpu driver surefoot python torch triton transformers vllm",
        "settings": "name value source",
        "coverage": "deployment needed bundled gaps",
        "operations": "name backend explanation problem",
        "stats": "loaded compiled trials",
    },
    "tune": {
        "": "gpu subjects",
        "subjects": "subject shape candidates complete winner us default_us",
        "subjects.candidates": None,
    },
    "bench": {
        "": "case group bytes_moved flops timings plan_us",
        "timings": None,
        "timings.*": "us host_us wall_us error problem",
    },
}


def read_report(command, text):
    report = json.loads(text)
    _check(KEYS[command], "", report)
    return report


def _check(keys, path, value):
    if isinstance(value, list):
        for each in value:
            _check(keys, path, each)
    elif isinstance(value, dict):
        assert keys[path] is None or set(value) == set(keys[path].split()), path
        for key, inner in value.items():
            if key == "operators" and value["all"]:  # the catalogue lists no specs
                assert inner == {}
                continue
            _check(keys, f"{path}.{key if keys[path] else '*'}".lstrip("."), inner)
