"""The families, in the order in which they are fitted."""

from ..._core.arrays import as_list, format_names
from ..._core.errors import InputError, Parameter
from ..._core.types import Columns
from .contract import Family
from .nonparametric.family import fit_mixtures
from .parametric.family import fit_parametric
from .point_expfam.family import fit_point_expfam
from .two_gamma.family import fit_two_gamma

FAMILIES = {
    "point": Family("point mass", fit_parametric),
    "gamma": Family("Gamma", fit_parametric, null_model="point", nested_families=("point",)),
    "point_gamma": Family("point-Gamma", fit_parametric, null_model="gamma", nested_families=("gamma",)),
    "point_expfam": Family("point-exponential", fit_point_expfam),
    "unimodal": Family("unimodal", fit_mixtures, null_model="gamma", nested_families=("gamma",)),
    "npmle": Family(
        "nonparametric",
        fit_mixtures,
        null_model="unimodal",
        nested_families=("point_gamma", "point_expfam", "unimodal"),
    ),
    "two_gamma": Family("two Gammas", fit_two_gamma, initialized_from="npmle"),
}
# A stored verdict is an index into this tuple, so its order must not change.
VERDICTS = ("point", "gamma", "point_gamma", "unimodal", "npmle")


def resolve_models(models: Columns) -> tuple[str, ...]:
    """Validate `models`, and return them with the families that they depend on, in the order of `FAMILIES`."""
    requested = list(VERDICTS) if models is None else as_list(models)
    if not requested or not set(requested) <= set(FAMILIES):
        raise InputError(
            t"{Parameter('models')} must be one or more of {format_names(list(FAMILIES))}, not {models!r}."
        )
    for name in requested:  # the loop also visits the names that it appends
        if dependency := FAMILIES[name].null_model or FAMILIES[name].initialized_from:
            requested.append(dependency)
    if set(VERDICTS) <= set(requested):  # patterns are then classified too, which requires this fit
        requested.append("two_gamma")
    return tuple(name for name in FAMILIES if name in requested or name == "point")
