"""OpenCV's settings."""

from __future__ import annotations

from mpnb.state.settings import Table, accessors

SETTINGS: Table = {
    "OpenCV threads": accessors("cv2", "getNumThreads", "setNumThreads"),
    "OpenCV optimizations": accessors("cv2", "useOptimized", "setUseOptimized"),
}
