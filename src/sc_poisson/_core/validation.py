"""Validation of scalar arguments and input sizes."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from .errors import InputError, Message, Parameter
from .hints import Hint
from .limits import MAX_THETA

NEGLIGIBLE_THETA = 1e-12


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raise InputError unless the `value` of parameter `name` is one of `choices`."""
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise InputError(t"{Parameter(name)} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_positive_integer(name: str, value: Any) -> int:
    """Return `value` as an int, or raise InputError unless it is a positive integer."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise InputError(t"{Parameter(name)} must be a positive integer, not {value!r}.")
    return int(value)


def check_nonnegative(name: str, value: Any) -> float:
    """Return `value` as a float, or raise InputError unless it is finite and non-negative."""
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise InputError(t"{Parameter(name)} must be a finite, non-negative number, not {value!r}.")
    return float(value)


def check_fraction(name: str, value: Any) -> float:
    """Return `value` as a float, or raise InputError unless it is strictly between 0 and 1."""
    if not isinstance(value, Real) or not 0 < float(value) < 1:
        raise InputError(t"{Parameter(name)} must be between 0 and 1, not {value!r}.")
    return float(value)


def check_limit(count: float, limit: float, description: Message, hint: Hint) -> None:
    """Raise InputError if the `count` of the items in `description` exceeds `limit`."""
    if count > limit:
        raise InputError(t"{count:,.0f} {description} exceed the limit of {limit:,.0f}.", hint=hint)


def resolve_target_sum(target_sum: Any, default: float) -> float:
    """Return the validated `target_sum`, or `default` for None."""
    if target_sum is not None and check_nonnegative("target_sum", target_sum) == 0:
        raise InputError(t"{Parameter('target_sum')} must be positive, not {target_sum!r}.")
    return float(default if target_sum is None else target_sum)


def resolve_dispersion(value: Any) -> float:
    """Return the validated `measurement_dispersion`; None and negligible values are 0."""
    theta = 0.0 if value is None else check_nonnegative("measurement_dispersion", value)
    if theta > MAX_THETA:
        raise InputError(
            t"{Parameter('measurement_dispersion', value)} exceeds the limit of {MAX_THETA:g}. It is the θ of the "
            t"variance m + θm², such as 0.005, and not its inverse."
        )
    return theta if theta >= NEGLIGIBLE_THETA else 0.0
