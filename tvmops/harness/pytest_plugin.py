"""The fixtures `target` and `golden`. pytest loads this in every project, so it imports no TVM."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from tvmops.harness.running.names import target_names

_WRITTEN = pytest.StashKey[set[Path]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tvmops")
    about = "a target for the fixture `target`, such as llvm, avx2, aarch64, cuda or all"
    group.addoption(
        "--tvmops-target", action="append", metavar="TARGET", help=f"{about}; repeatable"
    )
    group.addoption(
        "--update-goldens",
        action="store_true",
        help="have the fixture `golden` write its snapshots",
    )
    parser.addini("tvmops_targets", f"each is {about}", type="args", default=["llvm"])


def pytest_configure(config: pytest.Config) -> None:
    names = config.getoption("--tvmops-target") or config.getini("tvmops_targets") or ["llvm"]

    # With parameters of its own, it gives way to a test's or a project's `target` as usual.
    class Targets:
        @pytest.fixture(params=target_names(names))
        def target(self, request: pytest.FixtureRequest) -> Any:
            """Each target of --tvmops-target. One that cannot run here skips the test."""
            from tvmops.core.imports import import_without_torch

            import_without_torch("tvm")
            from tvmops.harness.running.runners import runner_for, why_not

            if reason := why_not(runner_for(request.param)):
                pytest.skip(reason)
            return request.param

    config.pluginmanager.register(Targets(), "tvmops-targets")


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> Callable[..., None]:
    """`golden(executor, name=None)` checks it against this test's snapshot, in `goldens/`.

    All targets share one snapshot. With --update-goldens the first writes it and the rest check.
    """
    words = [request.path.stem, getattr(request.cls, "__name__", ""), request.node.name]
    if "target" in getattr(getattr(request.node, "callspec", None), "params", ()):
        target = re.escape(str(request.node.callspec.params["target"]))
        words[-1] = re.sub(rf"(?<=[\[-]){target}(?=[]-])", "", words[-1], count=1)
    stem = "-".join(words)
    written = request.config.stash.setdefault(_WRITTEN, set())

    def check(executor: Any, name: str | None = None) -> None:
        __tracebackhide__ = True
        from tvmops.harness.snapshots.goldens import Golden

        safe = re.sub(r"[^\w.]+", "-", f"{stem}-{name or ''}").strip("-")
        file = request.path.parent / "goldens" / f"{safe}.golden"
        if request.config.getoption("--update-goldens") and file not in written:
            Golden.of(executor).save(file)
            written.add(file)
        elif not file.exists():
            pytest.fail(f"there is no snapshot {file}; run pytest with --update-goldens")
        elif stale := Golden.load(file).departure_from(executor):
            pytest.fail(f"the snapshot {file} is stale: {stale}; run pytest with --update-goldens")
        else:
            Golden.load(file).check(executor.runner, op=executor.op)

    return check
