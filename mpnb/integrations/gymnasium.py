"""Has mpnb, and not cloudpickle, pickle the factory of a Gymnasium environment.

Gymnasium's wrapper would hide the factory in cloudpickle's bytes, with copies of its globals.
"""

from __future__ import annotations

from mpnb.serialize import reducers

REDUCERS = {"gymnasium.vector.utils.misc.CloudpickleWrapper": reducers.whole_dictionary}
