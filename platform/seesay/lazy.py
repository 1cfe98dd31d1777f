"""A table of classes by name, each imported when it is first asked for."""

import pkgutil
from collections import UserDict
from typing import Any


class LazyClasses(UserDict[str, Any]):
    """Its values are written as `module:Class`."""

    def __getitem__(self, name: str) -> Any:
        return pkgutil.resolve_name(self.data[name])
