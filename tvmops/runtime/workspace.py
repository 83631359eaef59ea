"""Working memory, which all programs share: a process holds one block for each call in progress."""

import contextlib

from tvmops.runtime.arrays import aligned_empty


class WorkingMemory:
    __slots__ = ("_memory", "address", "nbytes")

    def __init__(self, nbytes: int) -> None:
        self._memory = aligned_empty((nbytes,), "uint8")
        self.address, self.nbytes = self._memory.ctypes.data, nbytes


_idle: list[WorkingMemory] = []
give_back = _idle.append


def borrow(nbytes: int) -> WorkingMemory:
    """The block that was used last, and so is warm. One that is too small is replaced."""
    try:
        block = _idle.pop()
    except IndexError:
        return WorkingMemory(nbytes)
    if block.nbytes >= nbytes:
        return block
    del block
    return WorkingMemory(nbytes)


def release(nbytes: int) -> None:
    """Frees the idle blocks that were made for a program which needed `nbytes`, and is gone."""
    for block in [block for block in tuple(_idle) if block.nbytes == nbytes]:
        with contextlib.suppress(ValueError):  # another thread has borrowed it meanwhile
            _idle.remove(block)
