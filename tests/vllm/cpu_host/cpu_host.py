"""A platform plugin under which vLLM's wheel for GPUs runs its usual model runner on the CPU, with Triton interpreted.

This folder goes on PYTHONPATH. The classes are in another module, since vLLM loads this one while it is half imported.
"""


def platform():
    return "cpu_platform.Platform"
