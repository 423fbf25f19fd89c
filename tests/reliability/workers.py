"""A program that prepares as a server's main process does, then serves from a forked and a spawned worker."""

import multiprocessing

import torch

import surefoot as sf


def serve():
    from tests.attention.scenario import Scenario  # which asks CUDA for its devices, so the parent must not
    from tests.support import DEVICE

    case = Scenario([(1, 900), (30, 30)])
    case.assert_matches(case.server("auto")(case.q, case.cache))
    return sf.Sampler(1000, device=DEVICE)(torch.arange(1000.0, device=DEVICE)[None], top_k=1).item()


if __name__ == "__main__":
    sf.workspace_bytes(sf.AttentionSpec(q_heads=4, kv_heads=2, head_dim=64), sf.Limits(), device="h100")
    with multiprocessing.get_context("fork").Pool(1) as forked, multiprocessing.get_context("spawn").Pool(1) as spawned:
        results = [pool.apply_async(serve) for pool in (forked, spawned)]
        print(*(result.get(timeout=300) for result in results))
