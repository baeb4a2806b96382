"""The interface that a family implements."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from ..._core.types import Bools, Floats
from ..._measurement.summary.summary import Summary
from .priors import Priors


@dataclass(frozen=True)
class FamilyFit:
    """A family's fit of each unit of a summary. The pmf, moments and posteriors are all derived from `priors`."""

    loglik: Floats
    priors: Priors
    n_parameters: Floats
    loglik_lower_bound: Floats | None = None  # the log likelihood of a member of this family that another solver found
    loglik_upper_bound: Floats | None = None  # a proven upper bound on this family's maximum log likelihood
    extra_df: Floats | float = 0.0  # degrees of freedom that its tests add to `n_parameters`
    is_npmle: Bools | bool = False  # no distribution of any family has a higher likelihood
    columns: dict[str, Floats] = field(default_factory=dict)  # for `var`, without the family's name as a prefix


# The arguments are a summary, θ, the fits of the preceding families, and the names of the requested families.
type FamilySolver = Callable[[Summary, float, Mapping[str, FamilyFit], Collection[str]], dict[str, FamilyFit]]


@dataclass(frozen=True)
class Family:
    """An entry of the registry. Families that are fitted together have the same solver."""

    label: str
    solver: FamilySolver
    null_model: str | None = None  # the null model of its p-value
    initialized_from: str | None = None  # a family that its solver requires, if it has no null model
    nested_families: tuple[str, ...] = ()  # the families that are nested in it
