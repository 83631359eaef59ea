"""Any kernel at all: vectors along the last axis, with gathers where need be, on all threads.

    y[i, j] = x[i, j * j % n]    gathers a vector of j at a time

A reduction runs in its written order, so a combiner need not be commutative.
"""

from typing import Self

from tvmops.ir.kernel import Kernel
from tvmops.schedules.cpu.elementwise import Elementwise
from tvmops.schedules.template import Machine


class Fallback(Elementwise):
    name = "fallback"

    @classmethod
    def match(cls, kernel: Kernel, machine: Machine) -> Self:
        return cls(kernel, machine)
