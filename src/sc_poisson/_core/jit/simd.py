"""SIMD vectors of one register, for loops that are too short for the compiler to vectorise well.

A vector is a short NumPy array in Python, and one register in compiled code, where + - * / are elementwise.
Arrays that vectors are loaded from must be contiguous, and padded to a multiple of the vector length.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike, NDArray

type Vector = Any

REGISTER_BYTES = 32
LANES = REGISTER_BYTES // 8  # of float64
_FASTMATH_FLAGS = ("contract",)


def allocate_aligned(n_rows: int, width: int, dtype: DTypeLike) -> NDArray[Any]:
    """Allocate rows of at least `width` zeros that start and end on register boundaries."""
    item_bytes = np.dtype(dtype).itemsize
    width += -width % (REGISTER_BYTES // item_bytes)
    buffer = np.zeros(n_rows * width + REGISTER_BYTES // item_bytes, dtype)
    start = -buffer.ctypes.data % REGISTER_BYTES // item_bytes
    return buffer[start : start + n_rows * width].reshape(n_rows, width)


def pad_rows(table: NDArray[Any], dtype: DTypeLike) -> NDArray[Any]:
    """Copy a table into aligned rows."""
    rows = allocate_aligned(len(table), table.shape[1], dtype)
    rows[:, : table.shape[1]] = table
    return rows


def load(array: NDArray[Any], start: int) -> Vector:
    """Load a vector from index `start` of the flattened array."""
    return array.ravel()[start : start + REGISTER_BYTES // array.itemsize].copy()


def store(array: NDArray[Any], start: int, vector: Vector) -> None:
    """Store a vector at index `start` of the flattened array."""
    array.ravel()[start : start + len(vector)] = vector


def broadcast(value: float) -> Vector:
    """Return a vector of float64 with `value` in every lane."""
    return np.full(LANES, value, np.float64)


def sum_lanes(vector: Vector) -> float:
    """Return the sum of the lanes."""
    return vector.sum()


def sum_each_vector(a: Vector, b: Vector, c: Vector, d: Vector) -> Vector:
    """Return the sums of four vectors of float64 as one vector."""
    return np.sum([a, b, c, d], axis=1)


def compare_lanes(left: Vector, right: Vector) -> int:
    """Return a bit mask of the lanes in which `left` exceeds `right`."""
    return int((left > right) @ 2 ** np.arange(len(left)))


class _VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.n_lanes = 8 * REGISTER_BYTES // dtype.bitwidth
        super().__init__(f"vector({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # pragma: no cover
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.n_lanes))


def _register_lowering(function: Any, typer: Callable[..., Any], *argument_types: Any) -> Callable[..., Any]:
    """Register `typer` for the return type of `function`, and the decorated function as its code generator."""
    type_callable(function)(lambda _: typer)
    return lower_builtin(function, *argument_types)


def _get_pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:  # pragma: no cover
    array, start = signature.args[:2]
    data = context.make_array(array)(context, builder, values[0]).data
    pointer = builder.gep(data, [context.cast(builder, values[1], start, types.intp)])
    return builder.bitcast(pointer, context.get_value_type(_VectorType(array.dtype)).as_pointer())


def _shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:  # pragma: no cover
    return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(order))(order))


def _to_vector(context: Any, builder: Any, value: Any, value_type: Any, vector_type: Any) -> Any:  # pragma: no cover
    if value_type == vector_type:
        return value
    element = context.cast(builder, value, value_type, vector_type.dtype)
    vector = builder.insert_element(context.get_value_type(vector_type)(None), element, ir.IntType(32)(0))
    return _shuffle(builder, vector, vector, [0] * vector_type.n_lanes)


@_register_lowering(
    load, lambda array, start: _VectorType(array.dtype) if array.layout == "C" else None, types.Array, types.Integer
)
def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:  # pragma: no cover
    return builder.load(_get_pointer(context, builder, signature, values), align=1)


@_register_lowering(store, lambda array, start, vector: types.none, types.Array, types.Integer, _VectorType)
def _emit_store(context: Any, builder: Any, signature: Any, values: Any) -> Any:  # pragma: no cover
    builder.store(values[2], _get_pointer(context, builder, signature, values), align=1)
    return context.get_dummy_value()


@_register_lowering(broadcast, lambda value: _VectorType(types.float64), types.Float)
def _emit_broadcast(context: Any, builder: Any, signature: Any, values: Any) -> Any:  # pragma: no cover
    return _to_vector(context, builder, values[0], signature.args[0], signature.return_type)


@_register_lowering(sum_lanes, lambda vector: vector.dtype, _VectorType)
def _emit_sum_lanes(context: Any, builder: Any, signature: Any, values: Any) -> Any:  # pragma: no cover
    sums = values[0]
    stride = signature.args[0].n_lanes
    while stride := stride // 2:
        sums = builder.fadd(sums, _shuffle(builder, sums, sums, [k ^ stride for k in range(sums.type.count)]))
    return builder.extract_element(sums, ir.IntType(32)(0))


@_register_lowering(sum_each_vector, lambda a, b, c, d: a, _VectorType, _VectorType, _VectorType, _VectorType)
def _emit_sum_each_vector(context: Any, builder: Any, signature: Any, values: Any) -> Any:  # pragma: no cover
    def add_shuffled(left: Any, right: Any, *orders: list[int]) -> Any:
        return builder.fadd(*(_shuffle(builder, left, right, order) for order in orders))

    ab, cd = (add_shuffled(*pair, [0, 4, 2, 6], [1, 5, 3, 7]) for pair in (values[:2], values[2:]))
    return add_shuffled(ab, cd, [0, 1, 4, 5], [2, 3, 6, 7])


@_register_lowering(compare_lanes, lambda left, right: types.int64, _VectorType, _VectorType)
def _emit_compare_lanes(context: Any, builder: Any, signature: Any, values: Any) -> Any:  # pragma: no cover
    bits = builder.bitcast(builder.fcmp_ordered(">", *values), ir.IntType(signature.args[0].n_lanes))
    return builder.zext(bits, ir.IntType(64))


def _register_arithmetic(function: Any, instruction: str) -> None:
    def infer_type(left: Any, right: Any) -> Any:  # pragma: no cover
        return next((operand for operand in (left, right) if isinstance(operand, _VectorType)), None)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:  # pragma: no cover
        operands = zip(values, signature.args, strict=True)
        vectors = (_to_vector(context, builder, *operand, signature.return_type) for operand in operands)
        return getattr(builder, instruction)(*vectors, flags=_FASTMATH_FLAGS)

    _register_lowering(function, infer_type, _VectorType, _VectorType)(emit)
    lower_builtin(function, _VectorType, types.Number)(emit)
    lower_builtin(function, types.Number, _VectorType)(emit)


_register_arithmetic(operator.add, "fadd")
_register_arithmetic(operator.sub, "fsub")
_register_arithmetic(operator.mul, "fmul")
_register_arithmetic(operator.truediv, "fdiv")
