"""Ctrl-C in a long kernel: Python only records a signal, and handles it when the interpreter next runs."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, type_callable

_CHECK_SIGNALS = "PyErr_CheckSignals"


def check_interrupt() -> None:
    """Run Python's signal handlers and propagate their exceptions. It takes the GIL, so call it between long steps."""


@type_callable(check_interrupt)
def _type_check_interrupt(context: Any) -> Callable[[], Any]:
    return lambda: types.none


@lower_builtin(check_interrupt)
def _emit_check_interrupt(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    python = context.get_python_api(builder)
    module = builder.module
    function_type = ir.FunctionType(ir.IntType(32), [])
    function = module.globals.get(_CHECK_SIGNALS) or ir.Function(module, function_type, _CHECK_SIGNALS)
    gil_state = python.gil_ensure()
    status = builder.call(function, [])
    python.gil_release(gil_state)
    with builder.if_then(builder.icmp_signed("!=", status, status.type(0)), likely=False):
        context.call_conv.return_exc(builder)
    return context.get_dummy_value()
