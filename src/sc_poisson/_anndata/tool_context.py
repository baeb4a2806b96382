"""The steps that every function of `tl` and `pp` shares: log, read, copy, write and return.

::

    with run_tool("fitting", adata, key_added=key_added, copy=copy) as tool:
        data = tool.read_input(options, selection)
        record = ...
        tool.write_record(name, record)
        tool.write_size_factors(data)
    return tool.return_value
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Concatenate

from anndata import AnnData

from .._core.errors import InputError, Parameter
from .._core.log import log_task
from .._counts.tiles import Counts
from .._measurement.fit_input import FitInput
from .inputs.loader import CountOptions, Selection, load_fit_input
from .storage.fingerprints import get_checksums
from .storage.keys import check_key
from .storage.size_factor_column import check_size_factor_edit, write_size_factors
from .storage.writer import assign_slots, write_record


@dataclass
class ToolContext:
    """One call of a tool. A tool writes only after all validation and fitting, so that an error changes nothing."""

    adata: AnnData
    key_added: str | None
    copy: bool
    added_slots: list[str]  # for the log
    inputs: list[Any] = field(default_factory=list)  # hashed into the id of a record

    def read_input(self, options: CountOptions, selection: Selection) -> FitInput:
        """Load the counts and size factors. Raise InputError if that would ignore an edit of the size factor column."""
        data = load_fit_input(self.adata, options, selection)
        check_size_factor_edit(self.adata, data.size_factors, self.key_added)
        self.inputs += [get_checksums(data.counts), data.size_factors, data.cell_mask]
        return data

    def write[**P](
        self, writer: Callable[Concatenate[AnnData, P], list[str]], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Call `writer` on the output AnnData, and log the slots that it returns."""
        self.added_slots += writer(self._output, *args, **kwargs)

    def write_record(
        self, name: str, record: dict[str, Any], counts: Counts | None = None, **slots: Mapping[str, Any]
    ) -> None:
        """Replace `uns[name]` and its `slots`. With `counts`, also store the fingerprints of the cells and genes."""
        self.write(write_record, name, record, counts, self.inputs, **slots)

    def write_slots(self, **slots: Mapping[str, Any]) -> None:
        """Write `slots` that belong to no record."""
        self.write(assign_slots, slots)

    def write_size_factors(self, data: FitInput) -> None:
        """Write the size factor column of `key_added`."""
        self.added_slots.append(write_size_factors(self._output, data, self.key_added))

    @property
    def return_value(self) -> AnnData | None:
        """The written copy if `copy`, and otherwise None."""
        return self._output if self.copy else None

    @cached_property
    def _output(self) -> AnnData:
        """The AnnData to write to. A copy is made at the first write."""
        return _get_output_adata(self.adata, copy=self.copy)


@contextmanager
def run_tool(task: str, adata: AnnData, *, key_added: str | None, copy: bool) -> Iterator[ToolContext]:
    """Validate `key_added`, and log the start of `task`, its duration and the slots that it writes."""
    check_key("key_added", key_added)
    with log_task(task) as added_slots:
        yield ToolContext(adata, key_added, copy, added_slots)


def _get_output_adata(adata: AnnData, *, copy: bool) -> AnnData:
    """Return `adata`, or an in-memory copy of it if `copy`."""
    if copy:
        return adata.to_memory() if adata.isbacked else adata.copy()
    if adata.isbacked and adata.is_view:
        raise InputError(
            t"{Parameter('copy', False)} cannot add results to a view of a backed file. Select cells and genes with "
            t"{Parameter('mask_obs')} and {Parameter('mask_var')}, or pass {Parameter('copy', True)}."
        )
    return adata
