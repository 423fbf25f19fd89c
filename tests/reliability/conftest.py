"""A fuzzer's cases come in blocks. Those of a block share their kernels, and blocks can run side by side."""

from tests.support import HAS_GPU

BLOCK = 125 if HAS_GPU else 4


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        seeds = range(metafunc.config.getoption("--cases") or 2 * BLOCK)
        blocks = [seeds[first : first + BLOCK] for first in seeds[::BLOCK]]
        metafunc.parametrize("seeds", blocks, ids=[f"from-{block[0]}" for block in blocks])
