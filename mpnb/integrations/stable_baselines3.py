"""Has mpnb, and not cloudpickle, pickle the factory of a Stable-Baselines3 environment.

The library's wrapper would hide the factory in cloudpickle's bytes, with copies of its globals.
"""

from __future__ import annotations

from mpnb.serialize import reducers

REDUCERS = {
    "stable_baselines3.common.vec_env.base_vec_env.CloudpickleWrapper": reducers.whole_dictionary
}
