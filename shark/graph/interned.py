"""Hash-consing, so that equal expressions are one object and compare in constant time."""

from typing import Any
from weakref import WeakValueDictionary

_instances: "WeakValueDictionary[tuple[Any, ...], Any]" = WeakValueDictionary()


class Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        instance = _instances.get(key)
        return instance if instance is not None else _instances.setdefault(key, super().__call__(*fields))
