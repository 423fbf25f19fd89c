"""How every call hides from `torch.compile`: as a `torch.library` operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def opaque(
    name: str, *, mutates: Sequence[str] = (), fake: Callable[..., Any] | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Registers the function as ``torch.ops.surefoot.<name>``. ``fake`` gives empty results of the right shapes.

    Only compiled code goes through the operator, since PyTorch's dispatch takes longer than a launch.
    """

    def register(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        operator: Any = torch.library.custom_op(f"surefoot::{name}", function, mutates_args=mutates)
        if fake:
            operator.register_fake(fake)

        @functools.wraps(function)
        def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            if not torch.compiler.is_compiling():
                return function(*arguments, **options)
            with torch.no_grad():
                result: Result = operator(*arguments, **options)
            return result

        return call

    return register
