"""Stable-Baselines3 hides an environment's factory in cloudpickle's bytes, with copied globals."""

from __future__ import annotations

from mpnb.serialize import reducers

REDUCERS = {
    "stable_baselines3.common.vec_env.base_vec_env.CloudpickleWrapper": reducers.whole_dictionary
}
