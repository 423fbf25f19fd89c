"""The public interface is as tests/interface.txt has it. Lines may be added; to change one breaks users."""

import importlib
import inspect
import tomllib
from pathlib import Path
from types import FunctionType, MethodType

import torch
import typer

import surefoot as sf
from surefoot import settings
from surefoot.autotuner.decorator import TunedKernel
from surefoot.cli.app import app
from surefoot.compat import flash_attn, flashinfer
from surefoot.compat.flashinfer._wrapper import Wrapper

MODULES = sf, flash_attn, flashinfer, importlib.import_module("surefoot.integrations.transformers")


def signature(function):
    """Names, kinds and defaults."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"]))


def describe(name, value):
    if inspect.ismodule(value):
        yield f"{name}: {' '.join(value.__all__)}"
    elif isinstance(value, type) and issubclass(value, Exception):
        yield f"{name} < {' '.join(base.__name__ for base in value.__bases__)}"
    else:
        yield name + signature(value)
        for member, inner in inspect.getmembers(value) if isinstance(value, type) else ():
            if isinstance(inner, FunctionType | MethodType) and (member == "__call__" or not member.startswith("_")):
                yield f"{name}.{member}{signature(inner)}"
            elif isinstance(inner, property) and not member.startswith("_"):
                yield f"{name}.{member}"


def commands(name, command):
    for parameter in command.params:
        flags = "/".join(flag for flag in parameter.opts + parameter.secondary_opts if flag.startswith("-"))
        yield f"{name} {flags or parameter.name}"
    for inner in getattr(command, "commands", {}).values():
        yield from commands(f"{name} {inner.name}", inner)


def interface():
    for module in MODULES:
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield f"the options of the FlashInfer wrappers' run{signature(Wrapper._run)}"
    yield f"an autotuned kernel's explain{signature(TunedKernel.explain)}"
    yield f"surefoot.stats(): {' '.join(sf.stats())}"
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    yield from (f"{group}: {' '.join(names)}" for group, names in project["entry-points"].items())
    yield f"extras: {' '.join(project['optional-dependencies'])}"
    yield from commands("$ surefoot", typer.main.get_command(app))
    yield from (name for setting in settings.ALL for name in (setting.name, setting.fallback) if name)


def test_the_public_names_and_signatures():
    pinned = Path(__file__).with_name("interface.txt").read_text(encoding="utf-8")
    assert sorted(interface()) == sorted(pinned.splitlines())


def test_the_documented_attributes():
    spec, limits = sf.AttentionSpec(q_heads=2, kv_heads=1, head_dim=8), sf.Limits(max_requests=1, max_tokens=1)
    attention, sampler = sf.PagedAttention(spec, limits, device="cpu"), sf.Sampler(10, 3, device="cpu")
    for server in (attention, sampler):
        assert (server.backend, type(server.workspace_bytes), server.device) == ("torch", int, torch.device("cpu"))
    assert (attention.spec, attention.limits) == (spec, limits)
    assert (sampler.vocab, sampler.max_rows, sampler.dtype) == (10, 3, torch.float32)
    assert isinstance(sf.__version__, str)
