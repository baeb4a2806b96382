"""The exception for invalid input, which the library and the command each render in their own terms."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from string.templatelib import Interpolation, Template, convert
from typing import Any

from .hints import Hint

type Message = Template | str


@dataclass(frozen=True)
class Parameter:
    """A public parameter in a message, optionally with its value: `layer='raw'`, or `--layer raw` in the command."""

    name: str
    value: Any = ...

    def __str__(self) -> str:
        return self.name if self.value is ... else f"{self.name}={self.value!r}"


class InputError(ValueError):
    """Invalid arguments or data.

    `message` is a template string. Besides plain values it may interpolate a `Parameter`, a `Hint`, another template
    or another `InputError`. The attributes `parameter` and `hint` default to the first that the message contains.
    """

    def __init__(self, message: Message, *, hint: Hint | None = None, parameter: str | None = None) -> None:
        self.message = message if hint is None else t"{message} {hint}"
        values = list(_iter_values(self.message))
        self.parameter = parameter or next((value.name for value in values if isinstance(value, Parameter)), None)
        self.hint = hint or next((value for value in values if isinstance(value, Hint)), None)
        super().__init__(self.render())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self)

    @property
    def values(self) -> list[Any]:
        """Everything that the message interpolates, nested messages included."""
        return list(_iter_values(self.message))

    def render(
        self,
        format_parameter: Callable[[Parameter], str] = str,
        get_hint_text: Callable[[Hint], str] = lambda hint: hint.value,
    ) -> str:
        """Return the message as text. The defaults give the library's wording."""

        def render_part(part: Any) -> str:
            match part:
                case Parameter():
                    return format_parameter(part)
                case Hint():
                    return get_hint_text(part).format_map(_ParameterNames(format_parameter))
                case InputError():
                    return render_part(part.message)
                case Template():
                    return "".join(map(render_part, part))
                case Interpolation(value=Parameter() | Hint() | InputError() | Template()):
                    return render_part(part.value)
                case Interpolation():
                    return format(convert(part.value, part.conversion), part.format_spec)
            return part

        return render_part(self.message)


@dataclass(frozen=True)
class _ParameterNames:
    """Resolves the placeholders of a hint."""

    format_parameter: Callable[[Parameter], str]

    def __getitem__(self, name: str) -> str:
        return self.format_parameter(Parameter(name))


def _iter_values(message: Message) -> Iterator[Any]:
    for value in message.values if isinstance(message, Template) else ():
        if isinstance(value, InputError):
            yield from value.values
        elif isinstance(value, Template):
            yield from _iter_values(value)
        else:
            yield value
