"""Support for `anndata.acc` accessors.

A public function converts them to strings on entry, so that all other code, and the stored `params`, see only names.
"""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.acc import A, AdRef, LayerAcc, MetaAcc, MultiAcc, RefAcc

from ..._core.errors import InputError, Parameter
from ..._counts.source_names import X_LAYER

type Axis = Literal["obs", "var"]

OBS_PARAMETERS = (
    "groupby",
    "batch_key",
    "covariates",
    "replicate_key",
    "within",
    "interaction",
    "hue",
    "size_factors",
    "mask_obs",
)
VAR_PARAMETERS = ("mask_var", "gene_symbols", "background", "droplets")
AXIS_BY_PARAMETER: dict[str, Axis] = {**dict.fromkeys(OBS_PARAMETERS, "obs"), **dict.fromkeys(VAR_PARAMETERS, "var")}


def accept_accessors[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """Let `function` take accessors for its parameters that name columns, masks or layers."""
    parameter_names = list(signature(function).parameters)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        positional: Any = [*map(_convert_argument, parameter_names, args, strict=False), *args[len(parameter_names) :]]
        keywords: Any = {name: _convert_argument(name, value) for name, value in kwargs.items()}
        return function(*positional, **keywords)

    return wrapper


def read_referenced_vector(adata: AnnData, axis: Axis, name: str) -> pd.Series | None:
    """Read the vector along `axis` that `name` specifies in Scanpy's notation, as "obsm.X_pca.0", if there is one."""
    index = getattr(adata, f"{axis}_names")
    if name == f"{axis}.index":
        return index.to_series()
    reference = A.resolve(name, strict=False, vec=True) if isinstance(name, str) else None
    if reference is None or set(reference.dims) != {axis} or reference not in adata:
        return None
    values = adata[reference]
    return pd.Series(values if isinstance(values, pd.api.extensions.ExtensionArray) else np.asarray(values), index)


def _convert_argument(parameter: str, value: Any) -> Any:
    if parameter == "layer" and isinstance(value, AdRef | RefAcc):
        return _get_layer_name(value)
    if parameter not in AXIS_BY_PARAMETER:
        return value
    if isinstance(value, AdRef | RefAcc):
        return _get_vector_name(parameter, value)
    if isinstance(value, list | tuple) and any(isinstance(item, AdRef | RefAcc) for item in value):
        return [_convert_argument(parameter, item) for item in value]
    return value


def _get_layer_name(accessor: Any) -> str:
    matrix = accessor.acc if isinstance(accessor, AdRef) and len(accessor.dims) == 2 else accessor
    if not isinstance(matrix, LayerAcc) or matrix.scope is not None:
        raise InputError(t"{Parameter('layer')} must be A.X or a layer such as A.layers['counts'], not {accessor!r}.")
    return X_LAYER if matrix.k is None else matrix.k


def _get_vector_name(parameter: str, accessor: Any) -> str:
    axis = AXIS_BY_PARAMETER[parameter]
    if isinstance(accessor, AdRef) and set(accessor.dims) == {axis} and accessor.acc.scope is None:
        match accessor.acc, accessor.idx:
            case MetaAcc(), None:
                return f"{axis}.index"
            case MetaAcc(), column:
                return str(column)
            case MultiAcc(k=key), index:
                return f"{axis}m.{key}.{index}"
            case LayerAcc(k=key), (row, column):
                matrix = "X" if key is None else f"layers.{key}"
                return f"{matrix}[:,{column}]" if axis == "obs" else f"{matrix}[{row},:]"
    raise InputError(
        t"{Parameter(parameter)} must refer to a vector along {axis}, such as A.{axis}['name'], not {accessor!r}."
    )
