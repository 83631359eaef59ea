"""The C compiler, which links every program."""

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tvmops.core.errors import Unavailable
from tvmops.core.wording import first_errors


def c_compiler() -> list[str]:
    """The command in `$CC`, else the first of cc, gcc and clang on the path."""
    chosen = shlex.split(os.environ.get("CC", ""))
    for command in [chosen] if chosen else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    missing = f"the C compiler {chosen[0]!r}, named by CC," if chosen else "a C compiler"
    raise Unavailable(
        f"{missing} was not found; install one (on Debian: apt-get install gcc) or set CC"
    )


def cross_compiler(architecture: str) -> list[str]:
    """The compiler for another architecture than this machine's, as Debian names it."""
    name = f"{architecture}-linux-gnu-gcc"
    if not shutil.which(name):
        package = f"gcc-{architecture.replace('_', '-')}-linux-gnu"
        raise Unavailable(f"{name} was not found (on Debian: apt-get install {package})")
    return [name]


def link_library(
    output: Path, inputs: Sequence[Path], flags: Sequence[str] = (), compiler: Sequence[str] = ()
) -> None:
    """Compile and link C sources and objects into a shared library."""
    link_program(output, inputs, ["-shared", "-fPIC", "-fvisibility=hidden", *flags], compiler)


def link_program(
    output: Path, inputs: Sequence[Path], flags: Sequence[str] = (), compiler: Sequence[str] = ()
) -> None:
    """`compiler` is by default this machine's."""
    command = [*(compiler or c_compiler()), "-s", *flags]
    run_tool([*command, *map(str, inputs), "-lm", "-o", str(output)])


def run_tool(command: Sequence[str], folder: Path | None = None) -> str:
    """Runs the C compiler or one of its tools, and gives what it printed."""
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode:
        raise Unavailable(f"the C compiler {command[0]!r} failed: {first_errors(done.stderr)}")
    return done.stdout


def tool_of(compiler: Sequence[str], name: str) -> str:
    """The `ar` or `objcopy` that goes with it."""
    return run_tool([*compiler, f"-print-prog-name={name}"]).strip()


def compiler_for(architecture: str) -> list[str]:
    return c_compiler() if architecture == platform.machine() else cross_compiler(architecture)
