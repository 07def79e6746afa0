"""The snapshot has one definition. The real thing and the front end's types must agree with it."""

import re
import types
import typing

import pytest

from mpnb.monitor import schema
from tests.manual import ROOT

PROTOCOL = (ROOT / "labextension/src/protocol.ts").read_text(encoding="utf-8")
RECORDS = [value for value in vars(schema).values() if typing.is_typeddict(value)]
ATOMS = {int: "number", float: "number", str: "string", bool: "boolean", type(None): "null"}


def as_typescript(hint):
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is list:
        return as_typescript(*parts) + "[]"
    if origin is typing.Literal:
        return " | ".join(map(repr, parts))
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(as_typescript, parts))
    return ATOMS.get(hint, hint.__name__)


def fits(value, hint):
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if typing.is_typeddict(hint):
        fields = typing.get_type_hints(hint)
        is_alike = type(value) is dict and value.keys() == fields.keys()
        return is_alike and all(fits(value[k], fields[k]) for k in fields)
    if origin is list:
        return type(value) is list and all(fits(item, *parts) for item in value)
    if origin is typing.Literal:
        return value in parts
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, part) for part in parts)
    return isinstance(value, (int, float) if hint is float else hint)


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.__name__)
def test_the_front_end_has_the_same_fields_and_types(record):
    aliases = dict(re.findall(r"export type (\w+) = (.*);", PROTOCOL))
    [body] = re.findall(rf"export interface {record.__name__} {{(.*?)\n}}", PROTOCOL, re.DOTALL)
    theirs = {name: aliases.get(kind, kind) for name, kind in re.findall(r"(\w+): (.*);", body)}
    assert theirs == {k: as_typescript(v) for k, v in typing.get_type_hints(record).items()}


def test_a_real_snapshot_fits(kernel):
    kernel.run("pool = mp.Pool(2); error_of(pool.apply, os._exit, (3,))")
    snapshot = kernel.value("mpnb.status()")
    assert snapshot["workers"] and snapshot["findings"] and snapshot["helpers"]
    assert fits(snapshot, schema.Snapshot)
