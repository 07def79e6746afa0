"""Opens sound files again in workers, at the same frame, if they are open for reading."""

from __future__ import annotations

import importlib
import os
from pickle import PicklingError
from typing import Any

from mpnb.serialize.base_pickler import BasePickler
from mpnb.serialize.calls import NOT_IMPLEMENTED, Reduction
from mpnb.serialize.locating import NOT_ON_DISK, WRITABLE, path_named

_RAW_FILE_OPTIONS = "samplerate", "channels", "subtype", "endian", "format"


def _reduce_sound(_pickler: BasePickler, sound: Any) -> Reduction:
    if sound.closed or type(sound).__module__ != "soundfile":
        return NOT_IMPLEMENTED
    if sound.mode != "r":
        raise PicklingError(WRITABLE)
    if not (isinstance(sound.name, str | bytes | os.PathLike) and sound.seekable()):
        raise PicklingError(NOT_ON_DISK)
    options = {name: getattr(sound, name) for name in _RAW_FILE_OPTIONS if sound.format == "RAW"}
    return _reopen, (path_named(os.fsdecode(sound.name)), sound.name, options, sound.tell())


def _reopen(path: str, name: object, options: dict[str, object], frame: int) -> object:
    sound = importlib.import_module("soundfile").SoundFile(path, **options)
    sound._name = name
    sound.seek(frame)
    return sound


REDUCERS = {"soundfile.SoundFile": _reduce_sound}
