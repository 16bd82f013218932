"""Lets a Python that was built against a newer SQLite load an older one. A call to what that lacks would crash."""

import importlib
import os
import sys

_flags = sys.getdlopenflags()
sys.setdlopenflags(os.RTLD_LAZY)
importlib.import_module("_sqlite3")
sys.setdlopenflags(_flags)
