"""The settings of a low-rank model and of its solver."""

from dataclasses import dataclass
from typing import Any, Literal

from ...._core.errors import InputError, Parameter
from ...._core.validation import check_choice, check_nonnegative, check_positive_integer
from ..noise import NOISES, NoiseName
from .ascent import StoppingRule

type LinkName = Literal["log", "identity"]
type PriorName = Literal["hierarchical"] | None
DEFAULT_PENALTY = 10.0
DEFAULT_TOLERANCE = 1e-6
# A penalized fit under the log link stops early by default, because its held-out likelihood then no longer improves.
# It continues while a sweep adds this fraction of the total gain, because weak structure gives small gains.
EARLY_STOPPING_TOLERANCE = 1.5e-3
EARLY_STOPPING_GAIN_FRACTION = 0.007


@dataclass(frozen=True)
class LowRankSettings:
    """The validated arguments of `tl.low_rank`. The field names are public: `tl.compare_low_rank` accepts them."""

    n_comps: int | None
    link: LinkName = "log"
    noise: NoiseName = "gamma"
    penalty: float | None = None
    prior: PriorName = None
    max_iter: int = 300
    tol: float | None = None

    def __post_init__(self) -> None:
        check_choice("link", self.link, ("log", "identity"))
        check_choice("noise", self.noise, NOISES)
        check_choice("prior", self.prior, (None, "hierarchical"))
        if self.link == "identity" and self.noise == "point_gamma":
            raise InputError(
                t"{Parameter('noise', self.noise)} requires {Parameter('link', 'log')}, not {self.link!r}."
            )
        if self.prior is not None and (self.link != "identity" or self.noise is not None or self.penalty):
            raise InputError(
                t"{Parameter('prior', self.prior)} requires {Parameter('link', 'identity')} and "
                t"{Parameter('noise', None)}, and replaces {Parameter('penalty')}. Got {Parameter('link', self.link)}, "
                t"{Parameter('noise', self.noise)} and {Parameter('penalty', self.penalty)}."
            )
        if self.n_comps is not None:
            check_positive_integer("n_comps", self.n_comps)
        if self.penalty is not None:
            check_nonnegative("penalty", self.penalty)
        check_positive_integer("max_iter", self.max_iter)
        if self.tol is not None:
            check_nonnegative("tol", self.tol)

    @property
    def effective_penalty(self) -> float:
        """`penalty` with its default resolved, or 0 if `prior` replaces it."""
        if self.prior:
            return 0.0
        return DEFAULT_PENALTY if self.penalty is None else float(self.penalty)

    @property
    def stopping_rule(self) -> StoppingRule:
        """`max_iter` and `tol` with its default resolved."""
        if self.tol is None and self.link == "log" and self.effective_penalty:
            return StoppingRule(self.max_iter, EARLY_STOPPING_TOLERANCE, EARLY_STOPPING_GAIN_FRACTION)
        return StoppingRule(self.max_iter, DEFAULT_TOLERANCE if self.tol is None else self.tol)

    def check_design(self, *, has_design: bool) -> None:
        """Raise InputError if there are batches or covariates, and `link` does not support them."""
        if has_design and self.link == "identity":
            raise InputError(
                t"{Parameter('link', self.link)} does not support {Parameter('batch_key')} or "
                t"{Parameter('covariates')}. They require {Parameter('link', 'log')}, under which their effects add."
            )

    def to_params(self, n_comps: int) -> dict[str, Any]:
        """Return the stored `params` of a fit with `n_comps` factors."""
        return {
            "n_comps": int(n_comps),
            "link": self.link,
            "noise": self.noise,
            "penalty": self.effective_penalty,
            "prior": self.prior,
            "max_iter": self.max_iter,
            "tol": self.stopping_rule.tol,
        }
