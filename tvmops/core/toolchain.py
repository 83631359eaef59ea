"""The C compiler, which links every program."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tvmops.core.errors import Unavailable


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


def link_library(output: Path, inputs: Sequence[Path], flags: Sequence[str] = ()) -> None:
    """Compile and link C sources and objects into a shared library."""
    command = [*c_compiler(), "-shared", "-fPIC", "-s", "-fvisibility=hidden", *flags]
    command += [*map(str, inputs), "-lm", "-o", str(output)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise Unavailable(f"the C compiler {command[0]!r} failed: {done.stderr.strip()[-2000:]}")
