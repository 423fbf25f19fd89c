"""How the self-tests and tuning judge a result."""

from torch import Tensor

from surefoot.errors import SurefootError


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Of the worst token, in its norm. It is NaN if any element is, and no comparison passes that."""
    errors = (found.to(expected) - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    return float(errors.max())


def require_close(found: Tensor, expected: Tensor, tolerance: float) -> None:
    if not (error := relative_error(found, expected.float())) < tolerance:
        raise SurefootError(f"wrong numbers, with a relative error of {error:.2g}")
