"""An export checks each feature of the CPU that its code may use."""

from pathlib import Path

import numpy as np
import pytest
from exported import affine

import tvmops
from tvmops.core.targets import host, resolve_target
from tvmops.deploy import features


@pytest.mark.parametrize(
    ("cpu", "unlisted"),
    [("arrowlake-s", {"avxvnniint8", "avxneconvert"}), ("diamondrapids", {"egpr", "avx10.2"})],
)
def test_features_that_cpuinfo_never_lists_are_checked(cpu, unlisted, monkeypatch):
    target = resolve_target(f"llvm:{cpu}")
    monkeypatch.setattr(features, "host", lambda: target)
    monkeypatch.setattr(features, "_present", lambda query: True)
    assert unlisted <= set(features.required_features(features.without_hidden_features(target)))


def test_a_feature_that_a_hypervisor_hides_is_neither_used_nor_required(tmp_path, monkeypatch):
    *_, (name, hidden) = features.required_features(host()).items()
    present = features._present
    monkeypatch.setattr(features, "_present", lambda query: query != hidden and present(query))
    assert f"-{name}" in features.without_hidden_features(host()).to_tvm().attrs["mattr"]
    done = tvmops.export(affine(), tmp_path / "libaffine.so")
    (target,) = done.manifest["targets"]
    assert target["name"] == host().name and name not in target["features"]
    assert tvmops.load(done)(np.arange(4, dtype="float32")).tolist() == [0, 3, 6, 9]


def test_the_cpu_s_answers_agree_with_the_kernel_s():
    known = features._FEATURES[host().architecture]
    listed = set(Path("/proc/cpuinfo").read_text().split())
    names = known.keys() & {"avx", "avx2", "fma", "avx512f", "xop", "sse4a", "sve", "sha3"}
    assert {name for name in names if features._present(known[name])} == names & listed
