"""What the compiler, the tuner and bundles ask of a kind of device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from tvmops.compiler.linking.assembly import Library
from tvmops.compiler.linking.loading import Loader
from tvmops.compiler.planning.choices import Choices
from tvmops.compiler.planning.planner import Passes
from tvmops.core.roofline import Peaks
from tvmops.ir.kernel import Kernel
from tvmops.runtime.arrays import Array
from tvmops.runtime.program import Function, Program
from tvmops.schedules.template import Machine, Phase, Template


class TargetBackend(ABC):
    """
    Attributes:
        templates: all that a record may name.
        on_host: whether kernels run on this process's own cores and memory. Then they share working
            memory, have the CPU's roofline, and may be timed only while no other work runs.
    """

    passes: ClassVar[Passes]
    program: ClassVar[type[Program]]
    on_host: ClassVar[bool]

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def passes_for(self, choices: Choices) -> Passes:
        """A back end whose plans are not tuned keeps to the rules."""
        return self.passes

    @staticmethod
    @abstractmethod
    def templates() -> Sequence[type[Template]]: ...

    @abstractmethod
    def template_for(self, kernel: Kernel) -> Template:
        """The one that schedules it by default."""

    def alternatives(self, template: Template) -> list[Template]:
        """What a record may name for the kernel of `template`, which comes first."""
        return [template]

    @abstractmethod
    def machine_code(self, phases: Mapping[str, Phase]) -> bytes:
        """One kernel's phases, by their symbols, as an object file or an image."""

    @abstractmethod
    def link(self, library: Library, path: Path) -> None:
        """With the sources beside it, in a folder that is the caller's to remove."""

    @abstractmethod
    def loader(self, path: Path) -> Loader:
        """For a linked library."""

    def deferred(self, linked: Callable[[], Path], start: Callable[[Loader], Function]) -> Function:
        """The function of a program. It may be started as late as its first call."""
        return start(self.loader(linked()))

    @abstractmethod
    def repeatable(
        self, function: Function, arrays: Sequence[Array], **sizes: Array
    ) -> Callable[[], None]:
        """A call to time, which moves no data that a model would not move."""

    @abstractmethod
    def in_turns(self, runs: Sequence[Callable[[], None]], rounds: int) -> list[list[float]]:
        """The seconds of each repeatable call, in each round."""

    @abstractmethod
    def clocked(
        self, path: Path, symbols: Sequence[str], run: Callable[[], object]
    ) -> dict[str, tuple[float, int]]:
        """Each phase's seconds and calls in one run of a library that was built with profile.h."""

    @abstractmethod
    def listing(self, phases: Sequence[Phase], assembly: bool) -> str:
        """For people to read: what the compiler is given, or what it makes."""

    def peaks(self) -> Peaks | None:
        """The device's roofline, if it can be measured."""
        return None

    @abstractmethod
    def runtime(self, folder: Path) -> Path | None:
        """What a machine without tvmops needs beside a library, built in `folder` if need be."""
