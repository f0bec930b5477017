"""Imported before all else, so that an unsupported system gets a message and not a missing attribute."""

import os
import sys

if sys.platform == "win32" or not hasattr(os, "register_at_fork"):
    raise ImportError("Tilewright needs POSIX threads, as Linux has. On Windows, install it under WSL.")
