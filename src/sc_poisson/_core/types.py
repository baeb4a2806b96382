"""Type aliases shared by the package."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

type Floats = NDArray[np.float64]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]

type Mask = ArrayLike | str | None
type SizeFactors = ArrayLike | str | None
type Background = ArrayLike | str | None
type Columns = str | Sequence[str] | None
type Seed = int | np.random.Generator | np.random.SeedSequence | None
