"""Dynamic shapes for a frontend that has only static ones: a build for each shape, with shared weights."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

from shark.runtime.session import Session
from shark.runtime.tensors import Array

MAX_SHAPES = 16


class Specializations:
    """Stands in for a session. The builds that were used least recently are dropped."""

    def __init__(self, first: Session, example: Sequence[Array], build: Callable[[Sequence[Array]], Session]) -> None:
        self._sessions = OrderedDict({_shapes(example): first})
        self._build = build
        self._lock = threading.Lock()

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        shapes = _shapes(arrays)
        with self._lock:
            session = self._sessions.pop(shapes, None) or self._build(arrays)
            self._sessions[shapes] = session
            if len(self._sessions) > MAX_SHAPES:
                self._sessions.popitem(last=False)
        return session.run(arrays)

    def reset(self) -> None:
        """Models with state are not specialised, so there is nothing to reset."""


def _shapes(arrays: Sequence[Array]) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in arrays)
