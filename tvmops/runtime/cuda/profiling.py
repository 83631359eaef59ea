"""Times each launch of a library that was built with profile.h, by the device's own events."""

import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from tvmops.core.cuda_driver import Driver
from tvmops.runtime.cuda.timing import keep_busy

_Stamp = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_BUSY_FILLS = 8


def launch_seconds(
    driver: Driver, library: Path, run: Callable[[], object]
) -> dict[str, list[float]]:
    """Of each launch, by its symbol. `run` calls the library once, on stream 0."""
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(str(library)), "tvmops_stamp")
    stamps: list[tuple[bytes | None, ctypes.c_void_p]] = []
    with driver, contextlib.ExitStack() as events:

        def stamp(symbol: bytes | None) -> None:
            # An idle GPU would record the first event at once, and then wait for the launch.
            if symbol is None and (not stamps or driver.has_passed(stamps[-1][1])):
                keep_busy(driver, _BUSY_FILLS)
            stamps.append((symbol, events.enter_context(driver.event())))
            driver.call("cuEventRecord", stamps[-1][1], None)

        hook.value = ctypes.cast(callback := _Stamp(stamp), ctypes.c_void_p).value
        try:
            run()
        finally:
            hook.value = None
            del callback
        found = defaultdict(list)
        for (_, start), (symbol, stop) in zip(stamps[::2], stamps[1::2]):
            found[(symbol or b"").decode()].append(driver.between(start, stop))
    return found
