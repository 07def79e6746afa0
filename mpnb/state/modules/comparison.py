"""Decides, in the kernel, what to do where a worker's import of a module differs from the kernel's.

`outlines` finds the differences. Floats, arrays and random generators are data, so the baseline is
corrected, and the kernel's values follow as changes do. Integers and text may stand for something
that the import opened, so they stay the worker's own.

The same comparison finds what was changed in a late module, before there was a baseline. There a
difference is also a change if the module's text spells out what the worker has.

Throughout, "ours" is the kernel's and "theirs" is the other process's.
"""

from __future__ import annotations

from typing import Any

from mpnb.base import journal
from mpnb.serialize import paths
from mpnb.state.modules import accessors, baseline, library_code, native_state, policy, walk
from mpnb.state.modules.accessors import VARIABLES, Accessor
from mpnb.state.modules.baseline import Package
from mpnb.state.modules.changes import ABSENT, UNKNOWN, Change
from mpnb.state.modules.exclusions import describes_process, package_of
from mpnb.state.modules.outlines import ALL, Difference, Summary, summary

Unplaced = dict[int, Any]  # By id: the objects that corrections have taken from their modules.


def _kind(of: Summary) -> object:
    """Return the kind of thing that a summary stands for."""
    return of[0] if type(of) is tuple else type(of)


def _differ_in_floats(ours: Summary, theirs: Summary) -> bool:
    """Whether two summaries are of floats, or of tuples that differ only in floats."""
    if _kind(ours) == _kind(theirs) == "tuple" and len(ours[1]) == len(theirs[1]):
        return all(
            a == b or _differ_in_floats(a, b) for a, b in zip(ours[1], theirs[1], strict=True)
        )
    return _kind(ours) == _kind(theirs) and _kind(ours) in ("float", "complex")


def _constant(of: Summary) -> object:
    """Return the constant that a summary stands for, to be looked for in a module's code."""
    return tuple(map(_constant, of[1])) if _kind(of) == "tuple" else of


def _was_changed(package: Package, change: Change, ours: Summary, theirs: Summary) -> bool:
    """Whether a difference in a late module is a change, and not the import's own doing."""
    module = baseline.module_of(change.owner)
    variable = change.key if change.accessor is VARIABLES else ""
    if describes_process(module):
        if ABSENT in (ours, theirs) or type(change.new) not in paths.ATOMS:
            return policy.holds_users_code(change)
    elif theirs is ABSENT:
        return True
    elif ours is ABSENT:
        is_attribute = variable or (package.is_own and change.accessor.is_named)
        if is_attribute or change.accessor.base is list:
            return True
        return library_code.is_literal(change.key, module)
    # A library may choose between two functions by whether it is in a notebook.
    may_be_chosen = variable and not package.is_own and _kind(ours) in ("code", "bool")
    if may_be_chosen and library_code.is_chosen(module, variable):
        return policy.holds_users_code(change)
    if _kind(ours) != _kind(theirs) or _kind(ours) in ("bool", "code", "member", "object"):
        return True
    return library_code.is_literal(_constant(theirs), module, variable or None)


def _correct(
    package: Package,
    owner: object,
    accessor: Accessor,
    slots: dict[object, object],
    unplaced: Unplaced,
) -> None:
    package.corrections += 1
    unplaced.update(baseline.correct(owner, accessor, slots))


def _settle(
    package: Package, difference: Difference, unplaced: Unplaced, *, is_late: bool
) -> list[Change]:
    """Correct the baseline where the kernel's value is to follow.

    Returns the slots in which workers keep their own values.
    """
    key, accessor, ours, theirs = difference
    owner = baseline.placed_object(key)
    if baseline.original(owner, accessor) is None:
        return []
    if accessor is native_state.BYTES or accessor in native_state.of_instances(type(owner)):
        _correct(package, owner, accessor, {None: UNKNOWN}, unplaced)
    elif ALL not in ours and ALL not in theirs:
        return _settle_slots(package, owner, difference, unplaced, is_late=is_late)
    elif is_late and (place := baseline.place_of(owner)):
        _correct(package, place.owner, place.accessor, {place.key: UNKNOWN}, unplaced)
    elif accessor is not accessors.MEMBERS:
        return [Change(owner, accessor, None, UNKNOWN, UNKNOWN)]
    return []


def _settle_slots(
    package: Package, owner: object, difference: Difference, unplaced: Unplaced, *, is_late: bool
) -> list[Change]:
    """Do the work of `_settle` for a difference that lists its slots one by one."""
    _, accessor, ours, theirs = difference
    contents: Any = baseline.original(owner, accessor)
    held = dict(accessors.slots_of(contents))
    is_list = isinstance(contents, list)
    keys = {summary(key, {}): key for key in held}
    # An import that goes through a set, or makes up its keys, does either of these by itself.
    is_shuffled = is_list and sorted(map(repr, ours.values())) == sorted(map(repr, theirs.values()))
    has_other_keys = (
        not accessor.is_named and ours.keys() - theirs.keys() and theirs.keys() - ours.keys()
    )
    may_be_changed = is_late and not (is_shuffled or has_other_keys)
    corrections, staying = {}, []
    for slot in ours.keys() | theirs.keys():
        key = keys.get(slot, slot)
        our_value, their_value = ours.get(slot, ABSENT), theirs.get(slot, ABSENT)
        change = Change(owner, accessor, key, ABSENT, baseline.dereference(held.get(key, ABSENT)))
        kinds = {_kind(our_value), _kind(their_value)}
        if change.new is UNKNOWN or (change.new is ABSENT) != (our_value is ABSENT):
            continue  # Another worker's report has seen to it.
        is_key_unknown = our_value is ABSENT and type(key) not in (str, int)  # Only its summary.
        if is_key_unknown or "module" in kinds or policy.is_noise(change):
            continue
        has_moved = our_value == their_value  # Equal slots are reported only for their order.
        is_extra_float = is_list and kinds == {"float", _kind(ABSENT)}
        if has_moved or is_extra_float or _differ_in_floats(our_value, their_value):
            corrections[key] = UNKNOWN
        elif may_be_changed and _was_changed(package, change, our_value, their_value):
            corrections[key] = ABSENT if their_value is ABSENT else UNKNOWN
        else:
            staying.append(change)
    if corrections:
        _correct(package, owner, accessor, corrections, unplaced)
    return staying


def settle(differences: dict[str, list[Difference]]) -> None:
    """Act on the differences that another process has found, which are listed by module."""
    staying: dict[Package, list[Change]] = {}
    unplaced: Unplaced = {}
    with baseline.lock:
        packages = {name: baseline.packages[package_of(name)] for name in differences}
        for name, package in packages.items():
            if package.is_own or name not in package.compared:
                is_late = name in package.late
                for difference in differences[name]:
                    unsent = _settle(package, difference, unplaced, is_late=is_late)
                    worth_saying = (c for c in unsent if _is_worth_saying(package, c))
                    staying.setdefault(package, []).extend(worth_saying)
                package.compared.add(name)
        walk.rehome(unplaced)
        for name, package in packages.items():
            package.late.discard(name)
    for package, unsent in staying.items():
        if unsent:
            _warn(package, unsent)


def _is_worth_saying(package: Package, change: Change) -> bool:
    """Whether to warn that workers have their own value in this slot.

    That is so for a public value of the user's, and for a setting that may have been changed before
    mpnb was loaded.
    """
    is_value = type(change.new) in (*paths.ATOMS, tuple) or _kind(summary(change.new, {})) == "text"
    if type(change.new) is str and str(id(change.owner)) in change.new:
        return False  # An object has named itself after its address.
    module = baseline.module_of(change.owner)
    if package.is_own:
        may_have_been_set = module in package.late and policy.has_setter(package, change)
        is_exposed = may_have_been_set or policy.is_public(package, change)
        return is_exposed and (is_value or not change.accessor.is_named)
    is_setting = is_value and change.accessor.is_named and not describes_process(module)
    if not (is_setting and module in package.late and policy.is_public(package, change)):
        return False
    if change.accessor not in (VARIABLES, accessors.CLASS_ATTRIBUTES):
        return not library_code.labels_itself(change.owner, change.key)
    return not library_code.has_varying_import(module)


def _warn(package: Package, unsent: list[Change]) -> None:
    text = (
        f"Workers have their own {policy.listing(unsent)}: their import of {package.name} "
        "gave another value than the notebook has."
    )
    fix = "if they need the notebook's, give it a value in a cell, or pass it as an argument"
    journal.finding("state_not_sent", text, fix, about=(package.name, "import"))
