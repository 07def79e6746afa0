"""Copies XGBoost's configuration to workers."""

from __future__ import annotations

from mpnb.state.settings import Table, keywords

SETTINGS: Table = {
    "XGBoost configuration": keywords("xgboost", "get_config", "set_config"),
}
