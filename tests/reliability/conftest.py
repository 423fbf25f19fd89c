"""A fuzzer's cases come in blocks. Those of a block share their kernels, and blocks can run side by side."""


def pytest_generate_tests(metafunc):
    if "seeds" in metafunc.fixturenames:
        size = metafunc.module.BLOCK
        seeds = range(metafunc.config.getoption("--cases") or 2 * size)
        blocks = [(block, seeds[first : first + size]) for block, first in enumerate(seeds[::size])]
        metafunc.parametrize(("block", "seeds"), blocks, ids=[f"from-{some[0]}" for _, some in blocks])
