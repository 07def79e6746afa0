"""Gymnasium hides an environment's factory in cloudpickle's bytes, with copied globals."""

from __future__ import annotations

from mpnb.serialize import reducers

REDUCERS = {"gymnasium.vector.utils.misc.CloudpickleWrapper": reducers.whole_dictionary}
