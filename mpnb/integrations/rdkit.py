"""Copies RDKit's molecules whole. RDKit's own pickling drops properties and rounds coordinates."""

from __future__ import annotations

import importlib
from typing import Any

from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.state.settings import Table, accessors

_CHEM = "rdkit.Chem.rdchem"


def _reduce_molecule(pickler: BasePickler, molecule: Any) -> Reduction:
    is_rdkits = type(molecule).__module__ == _CHEM
    if not (pickler.is_state and is_rdkits) or pickler.follows_pickle:
        return NOT_IMPLEMENTED
    parts = importlib.import_module(_CHEM).PropertyPickleOptions
    data = molecule.ToBinary(parts.AllProps | parts.CoordsAsDouble)
    return _make_molecule, (type(molecule), data), vars(molecule) or None, None, None, _fill


def _make_molecule(kind: type, data: bytes) -> object:
    molecule = importlib.import_module(_CHEM).Mol(data)
    return molecule if type(molecule) is kind else kind(molecule)


def _fill(molecule: object, attributes: dict[str, object]) -> None:
    vars(molecule).update(attributes)


SETTINGS: Table = {
    "RDKit's pickled properties": accessors(
        _CHEM, "GetDefaultPickleProperties", "SetDefaultPickleProperties"
    ),
}

REDUCERS = {f"{_CHEM}.Mol": _reduce_molecule}
