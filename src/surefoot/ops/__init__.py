"""The operators. Each is a folder here and a name in the list; `base.Operator` says what it must provide.

This file and each operator's ``__init__`` import nothing heavy, since the compiler's processes pass through them.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.ops.base import Operator

#: In the order of reports. An operator may build on those before it.
NAMES = (
    "attention",
    "sampling",
    "linear",
    "elementwise",
    "moe",
)


@functools.cache
def operators() -> "tuple[Operator[Any, Any], ...]":
    return tuple(importlib.import_module(f"{__name__}.{name}.operator").OPERATOR for name in NAMES)


def operator_of(spec: object) -> "Operator[Any, Any]":
    return next(operator for operator in operators() if isinstance(spec, operator.spec_type))
