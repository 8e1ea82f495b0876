"""Probes that put NaN, or other rubbish, where no query should look."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from xattn.conformance._probes.locate import ROW_AXES, first, only_at
from xattn.conformance._probes.weights import NORMAL
from xattn.conformance._runner.call import CallError, Failure, Inputs
from xattn.conformance._runner.case import Case
from xattn.conformance._runner.notes import Notes
from xattn.conformance._runner.shape import Paging

_WILD_ENTRIES = (-1, 2**30)  # What allocators write for "no page", and what no pool holds


def _poisoned(inputs: Inputs, keys: np.ndarray) -> Iterator[tuple[str, float, Inputs]]:
    """The inputs with NaN or infinity at these keys of k or of v, and which of each it is."""
    for index, name in ((1, "k"), (2, "v")):
        for poison in (np.nan, np.inf):
            changed = list(inputs)
            changed[index] = np.where(keys[..., None], poison, inputs[index])
            yield name, poison, tuple(changed)


def _padding(case: Case) -> np.ndarray:
    """The keys `(B, 1, S)` past `kv_lengths`."""
    lengths = case.options.arrays.get("kv_lengths") if case.options else None
    lengths = case.lengths.keys if lengths is None else lengths
    return np.arange(case.shape.keys) >= lengths[:, None, None]


def hidden_nan(case: Case, notes: Notes) -> None:
    """Note whether NaN or infinity in a hidden key or value reaches the rows that cannot see it."""
    shape, inputs, keys = case.shape, case.normal("poison"), case.keys_to_hide()
    if shape.is_plain:
        # One key is enough, and makes the plainest example.
        keys = np.arange(shape.keys) == (0 if keys[0] else shape.keys - 1)
        where = f"position {first(keys)[0]}"
    else:
        keys, where = keys & ~_padding(case), "hidden keys"
    if not keys.any():
        return
    out, sees = case(*inputs), case.sees(keys)
    blind, shows = case.sees() & ~sees, True
    through: list[str] = []
    for name, poison, changed in _poisoned(inputs, keys):
        found = case(*changed)
        if (spoiled := case.differs_widely(out, found) & blind).any():
            through.append(name)
            message = (
                f"hidden NaN gets through: {poison} in {name} at {where} spoils query "
                f"{first(spoiled)[2]}, which cannot see it"
            )
            recipe = f"{NORMAL}, with {poison} in {name} at {where}"
            notes.warn("hidden NaN", case.failure("hidden-nan", message, recipe, changed))
        shows &= poison == np.inf or bool(np.isnan(found[sees]).any(axis=-1).all())
    if shape.is_plain:
        notes.found("visible NaN", "gives NaN" if shows else "is swallowed")
    if through:
        notes.found("hidden NaN", f"gets through from {' and '.join(dict.fromkeys(through))}", 1)
    elif blind.any():
        notes.found("hidden NaN", "is blocked")


def padding_nan(case: Case, notes: Notes) -> None:
    """Note whether what lies past `kv_lengths` matters, as in a cache that starts uninitialised."""
    inputs, padding = case.normal("poison"), _padding(case)
    if not padding.any():
        return
    out = case(*inputs)
    for name, poison, changed in _poisoned(inputs, padding):
        if (spoiled := case.differs_widely(out, case(*changed)) & case.sees()).any():
            item, _, query = first(spoiled)
            message = (
                f"padding is read: {poison} in {name} past kv_lengths spoils query {query} of "
                f"batch item {item}, so a cache must start as finite numbers"
            )
            recipe = f"{NORMAL}, with {poison} in {name} past kv_lengths"
            notes.warn("padding NaN", case.failure("padding-nan", message, recipe, changed))
            return


def sequence_nan(case: Case, notes: Notes) -> None:
    """Note whether NaN in one sequence, as from a request that overflowed, reaches another."""
    inputs, items = case.normal("poison"), np.arange(case.shape.batch)
    out, odd = case(*inputs), (items % 2 == 1)[:, None, None]
    for name, poison, changed in _poisoned(inputs, odd):
        if (spoiled := case.differs_widely(out, case(*changed)) & case.sees() & ~odd).any():
            message = f"{poison} in {name} of the odd sequences spoils sequence {first(spoiled)[0]}"
            recipe = f"{NORMAL}, with {poison} in {name} of the odd sequences"
            notes.warn("sequence NaN", case.failure("sequence-nan", message, recipe, changed))
            return


def spare_slots(case: Case, notes: Notes) -> None:
    """Slots and table entries past a length, or behind a window, may hold anything."""
    assert case.shape.paging
    inputs = case.normal("spare")
    before = case.outputs(inputs)
    for cause, words, paging in _rubbish(case.shape.paging, case.spec.band[0] is not None):
        other = case.with_paging(paging)
        calls, recipe = (case.call(inputs), other.call(inputs)), f"{NORMAL}; then {words}"
        try:
            found = other.outputs(inputs)
        except CallError as error:
            raise Failure(cause, f"it raises with {words}: {error}", recipe, *calls) from error
        spoiled = case.differs_widely(before["out"], found["out"]) & case.sees()
        if "lse" in found:
            spoiled |= case.differs_widely(before["lse"][..., None], found["lse"][..., None])
        if (spoiled := spoiled & case.sees()).any():
            item, head, query = at = first(spoiled)
            message = (
                f"the output depends on {words}: query {query} of sequence {item}, head {head}, "
                f"changes by {np.max(np.abs(found['out'] - before['out'])[at]):.2g}"
            )
            raise Failure(cause, message + only_at(spoiled, *ROW_AXES[:1]), recipe, *calls)


def _rubbish(paging: Paging, has_window: bool) -> Iterator[tuple[str, str, Paging]]:
    """A cause, the words and the pages for each kind of rubbish, the mildest first."""
    for frees_window in (False, True) if has_window else (False,):
        where = "behind the window" if frees_window else "past the lengths"
        clean = replace(paging, frees_window=frees_window)
        for cause, what, value in (
            ("spare-slots", "old keys and values", 64.0),
            ("padding-nan", "NaN", np.nan),
            ("padding-nan", "infinity", np.inf),
        ):
            yield cause, f"{what} in the slots {where}", replace(clean, spare_slot=value)
        for entry in _WILD_ENTRIES:
            words = f"{entry} in the entries of block_table {where}"
            yield "spare-entries", words, replace(clean, spare_entry=entry)
