"""What a soak watches for growth."""

import gc
import os
import sys
from pathlib import Path

import torch

import surefoot as sf


def usage():
    gc.collect()
    return {
        "kernels": sf.stats(),
        "gpu bytes": (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()),
        "python blocks": sys.getallocatedblocks(),
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
    }
