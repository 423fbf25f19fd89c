"""The facts about a GPU that decide kernels and workspace sizes, read from the device or looked up by name."""

import functools
import re
from dataclasses import dataclass, replace

import torch

from surefoot.errors import InputError

DeviceLike = torch.device | str | int


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str  # "sm90", "gfx942", or "interpreter"
    sms: int  # multiprocessors
    shared_bytes: int  # the most shared memory that one program may use

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, as in 90; 0 for other makers."""
        return int(self.arch[2:]) if self.arch.startswith("sm") else 0

    @property
    def is_real(self) -> bool:
        """False for a CPU, and for any other device that has no kernels of its own."""
        return self.arch != "interpreter"

    @property
    def is_architecture(self) -> bool:
        """Whether it stands for every GPU of its architecture, so that ``sms`` is only the most that one can have."""
        return self.name == self.arch

    @property
    def has_tensor_memory(self) -> bool:
        """Where the tensor cores keep their accumulators, in 512 columns."""
        return self.capability // 10 in (10, 11)

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel can start while the one before it drains (programmatic dependent launch)."""
        return self.capability >= 90


_KIB = 1024

#: Each with the SMs of its whole chip, which no product exceeds. So a size for one of these is only an upper bound.
ARCHITECTURES = {
    arch: Gpu(arch, arch, most_sms, shared_kib * _KIB)
    for arch, most_sms, shared_kib in (
        ("sm80", 128, 163),
        ("sm86", 84, 99),
        ("sm87", 16, 163),
        ("sm89", 144, 99),
        ("sm90", 144, 227),
        ("sm100", 160, 227),
        ("sm103", 160, 227),
        ("sm110", 24, 227),
        ("sm120", 192, 99),
        ("sm121", 48, 99),
        ("gfx942", 304, 64),
    )
}

#: The first of each architecture stands for it in a bundle.
GPUS = {
    name: replace(ARCHITECTURES[arch], name=name, sms=sms)
    for arch, products in {
        "sm80": {"a100": 108, "a800": 108, "a30": 56},
        "sm86": {"a10": 72, "a10g": 80, "a40": 84, "rtx3090": 82},
        "sm87": {"orin": 16},  # the Jetson AGX Orin with 64 GB; the smaller modules have fewer
        "sm89": {"l4": 58, "l20": 92, "l40s": 142, "l40": 142, "rtx4090": 128},
        "sm90": {"h100": 132, "h100-pcie": 114, "h200": 132, "h800": 132, "h20": 78, "gh200": 132},
        "sm100": {"b200": 148, "gb200": 152},
        "sm103": {"b300": 148, "gb300": 152},
        "sm110": {"thor": 20},  # the Jetson AGX Thor, T5000
        "sm120": {"rtx5090": 170, "rtx-pro-6000": 188},
        "sm121": {"dgx-spark": 48},
        "gfx942": {"mi300x": 304, "mi325x": 304},
    }.items()
    for name, sms in products.items()
}
_OTHER_NAMES = {"gb10": "dgx-spark", "spark": "dgx-spark", "h100-sxm": "h100"}

#: What any device that is not a GPU counts as. It has a few SMs so that plans split there as they do on a GPU.
INTERPRETER = Gpu("cpu", "interpreter", 4, 227 * _KIB)


def resolve(device: DeviceLike) -> torch.device:
    """``device`` as the tensors on it report it: with its index, and known to exist."""
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"device is {device!r}; it must be a torch device such as 'cuda' or 'cpu'.") from None
    if found.type == "cuda" and (found.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {device!r}, but PyTorch sees {torch.cuda.device_count()} GPUs; try 'cpu'.")
    try:
        return torch.empty(0, device=found).device
    except (RuntimeError, AssertionError, ImportError) as error:  # among others, in a fork made after CUDA started
        cause = str(error).partition("\n")[0][:200].rstrip(".")
        raise InputError(f"device is {device!r}, which PyTorch cannot use here: {cause}.") from None


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return replace(INTERPRETER, name=device.type)
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Gpu(card.name, card.gcnArchName.split(":")[0], card.multi_processor_count, card.shared_memory_per_block)
    shared_bytes = card.shared_memory_per_block_optin  # type: ignore[attr-defined, unused-ignore]
    return Gpu(card.name, f"sm{card.major}{card.minor}", card.multi_processor_count, shared_bytes)


def named(text: str) -> Gpu | None:
    """A GPU or an architecture. Case and separators do not count, so "DGX Spark" and "sm_90" are names."""
    names = {**GPUS, **ARCHITECTURES, **{other: GPUS[name] for other, name in _OTHER_NAMES.items()}}
    return next((gpu for name, gpu in names.items() if _squeezed(name) == _squeezed(text)), None)


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).lower()


def products_of(arch: str) -> list[str]:
    return [gpu.name for gpu in GPUS.values() if gpu.arch == arch]


def find_gpu(device: DeviceLike) -> Gpu:
    """The GPU behind a torch device, or the one with this name."""
    if isinstance(device, str) and (gpu := named(device)):
        if gpu.is_architecture:
            raise InputError(
                f"device is {device!r}, an architecture, whose GPUs differ in their number of SMs. "
                f"Name a GPU: {', '.join(products_of(gpu.arch))}."
            )
        return gpu
    try:
        return gpu_of(resolve(device))
    except InputError as error:
        raise InputError(f"{error} Or name a GPU: {', '.join(GPUS)}.") from None


def target_of(gpu: Gpu) -> Gpu | None:
    """The named GPU that gets the same kernels, if they can be built ahead. The count of SMs changes none of them."""
    alike = [each for each in GPUS.values() if (each.arch, each.shared_bytes) == (gpu.arch, gpu.shared_bytes)]
    if not alike or not gpu.capability:
        return None
    return alike[0] if gpu.is_architecture else min(alike, key=lambda each: (each != gpu, each.sms != gpu.sms))


def is_capturing(device: torch.device) -> bool:
    """Whether work for ``device`` is going into a CUDA graph, during which nothing may wait for it."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
