"""The rendering of `InputError`."""

import pickle

import pytest

from sc_poisson._core.errors import InputError, Parameter
from sc_poisson._core.hints import Hint


@pytest.fixture
def error():
    cause = InputError(t"{Parameter('layer', 'raw')} has {1234.5:,.0f} in {'{cell}'!r}.", hint=Hint.LOAD_RAW_COUNTS)
    return InputError(t"No counts: {cause}")


def test_library_text_names_parameters_and_values(error):
    assert isinstance(error, ValueError)
    assert str(error) == (
        "No counts: layer='raw' has 1,234 in '{cell}'. "
        "Load the raw counts, or pass the layer that contains them as layer."
    )


def test_attributes_come_from_nested_errors_and_survive_pickling(error):
    for copy in (error, pickle.loads(pickle.dumps(error))):
        assert (copy.parameter, copy.hint, str(copy)) == ("layer", Hint.LOAD_RAW_COUNTS, str(error))
        assert 1234.5 in copy.values


def test_another_interface_replaces_parameters_and_hints_but_not_values(error):
    text = error.render(lambda parameter: f"--{parameter.name}", lambda hint: "Try {layer}.")
    assert text == "No counts: --layer has 1,234 in '{cell}'. Try --layer."
