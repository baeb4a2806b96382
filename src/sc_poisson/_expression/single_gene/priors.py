"""Many fitted distributions in one ragged array."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ..._core.arrays import build_indptr, divide_or_zero, take_ragged
from ..._core.types import Bools, Floats, Ints

# Columns of `Priors.components`. A component is uniform on [lower, upper]. If these are equal, it is an atom, or with a
# positive dispersion the Gamma of that mean.
WEIGHT, LOWER, UPPER, DISPERSION = range(4)


@dataclass(frozen=True)
class Priors:
    """A mixture for each unit, which is a gene within a group. A unit with no components was not fitted."""

    indptr: Ints
    components: Floats  # components x (weight, lower, upper, dispersion)

    @classmethod
    def from_sizes(cls, sizes: ArrayLike, components: Floats) -> Self:
        """Split `components` into consecutive mixtures of these `sizes`."""
        return cls(build_indptr(sizes), np.ascontiguousarray(components))

    @classmethod
    def from_padded(cls, weight: ArrayLike, lower: ArrayLike, upper: ArrayLike, dispersion: ArrayLike) -> Self:
        """Build mixtures from units x components arrays, omitting the components whose `weight` is 0."""
        padded = np.broadcast_arrays(weight, lower, upper, dispersion)
        n_units, max_components = padded[WEIGHT].shape
        flat_indices = np.flatnonzero(padded[WEIGHT] > 0)
        sizes = np.bincount(flat_indices // max_components, minlength=n_units)
        return cls.from_sizes(
            sizes, np.stack([column.take(flat_indices) for column in padded], axis=1, dtype=np.float64)
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the units of `parts`."""
        return cls.from_sizes(
            np.concatenate([part.sizes for part in parts]), np.vstack([part.components for part in parts])
        )

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @property
    def sizes(self) -> Ints:
        """The number of components in each unit."""
        return np.diff(self.indptr)

    @cached_property
    def unit_of_component(self) -> Ints:
        """The unit index of each component."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def take(self, units: Ints) -> Self:
        """Copy the mixtures with the indices `units`."""
        sizes, component_indices = take_ragged(self.indptr, units)
        return self.from_sizes(sizes, self.components.take(component_indices, axis=0))

    def expand_units(self, unit_mask: Bools) -> Self:
        """Scatter the units to the true entries of `unit_mask`. The other units have no components."""
        return type(self)(self.indptr[build_indptr(unit_mask)], self.components)

    def with_atoms(self, unit_mask: Bools, location: Floats | float = 0.0) -> Self:
        """Add an atom at `location` to each unit in `unit_mask` that has no components."""
        needs_atom = unit_mask & (self.sizes == 0)
        locations = np.broadcast_to(location, needs_atom.shape)[needs_atom]
        atoms = np.zeros((len(locations), self.components.shape[1]))
        atoms[:, WEIGHT] = 1
        atoms[:, [LOWER, UPPER]] = locations[:, None]
        return self.from_sizes(
            self.sizes + needs_atom, np.insert(self.components, self.indptr[:-1][needs_atom], atoms, axis=0)
        )

    def with_pooled(self, group_fractions: Floats) -> Self:
        """Append to each gene's groups their mixture, which is the prior of a cell whose group is unknown."""
        n_groups = len(group_fractions)
        pooled_components = self.components.copy()
        pooled_components[:, WEIGHT] *= group_fractions[self.unit_of_component % n_groups]
        pooled = type(self)(self.indptr[::n_groups], pooled_components)
        group_units = np.arange(len(self)).reshape(-1, n_groups)
        pooled_units = len(self) + np.arange(len(group_units))
        return self.concatenate([self, pooled]).take(np.column_stack([group_units, pooled_units]).ravel())

    def compute_average(self, values: Floats) -> Floats:
        """Return each unit's weighted average of the components' `values`, or NaN if it has no components."""
        total = np.bincount(self.unit_of_component, self.components[:, WEIGHT] * values, minlength=len(self))
        return np.where(self.sizes > 0, total, np.nan)

    def compute_moments(self) -> tuple[Floats, Floats]:
        """Return each unit's mean and variance."""
        lower = self.components[:, LOWER]
        upper = self.components[:, UPPER]
        component_mean = (lower + upper) / 2
        component_variance = (upper - lower) ** 2 / 12 + self.components[:, DISPERSION] * component_mean**2
        mean = self.compute_average(component_mean)
        return mean, self.compute_average(component_variance + (component_mean - mean[self.unit_of_component]) ** 2)


def compute_binned_gini(weight: Floats, lower: Floats, upper: Floats) -> Floats:
    """Return the Gini coefficient of a mixture of uniforms that ascend along the last axis and do not overlap."""
    center = (lower + upper) / 2
    cumulative_weight = np.cumsum(weight, axis=-1)
    half_difference = weight * (center * (2 * cumulative_weight - weight - 1) + weight * (upper - lower) / 6)
    return divide_or_zero(half_difference.sum(axis=-1), (weight * center).sum(axis=-1))
