"""Copies scikit-learn's configuration to workers."""

from __future__ import annotations

from mpnb.state.settings import Table, keywords

SETTINGS: Table = {
    "scikit-learn configuration": keywords("sklearn", "get_config", "set_config"),
}
