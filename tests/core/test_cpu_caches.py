"""The size of the cache is read or looked up, and no record depends on it."""

from dataclasses import replace

import numpy as np
import pytest
from planning import plan

import tvmops
from tvmops import Spec, ops
from tvmops.compiler.objects import object_name
from tvmops.compiler.scheduling import alternatives, default_schedule
from tvmops.core import cpu_caches
from tvmops.core.targets import resolve_target
from tvmops.schedules.template import Machine


@pytest.mark.parametrize(
    ("size", "sharing", "siblings", "kib"),
    [
        ("2048K", "00000000,00000003", "00000000,00000003", 2048),
        ("2048K", "f", "1", 512),
        ("4096K", "1", "1", None),
        ("", "1", "1", None),
    ],
    ids=["hyperthreads", "a_cluster_of_cores", "made_up", "unreadable"],
)
def test_the_host_has_its_share_of_its_cache(size, sharing, siblings, kib, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_caches, "usable_cpus", lambda: {5, 3})
    files = {"cache/index0/level": "1", "cache/index2/level": "2", "cache/index2/size": size}
    files |= {"cache/index2/shared_cpu_map": sharing, "topology/thread_siblings": siblings}
    for name, text in files.items():
        (file := tmp_path / "cpu3" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    assert cpu_caches.host_l2_bytes(tmp_path) == (kib and kib << 10)
    assert cpu_caches.host_l2_bytes(tmp_path / "missing") is None


def test_named_cpus_are_llvms_and_others_go_by_their_vectors():
    for kib, names in cpu_caches._KIB.items():
        for name in names.split():
            assert resolve_target(f"llvm:{name}").l2_bytes == kib << 10
    assert resolve_target("llvm:x86-64-v4").l2_bytes == 1 << 20


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (ops.matmul, [(4, 512), (512, 512)]),
        (ops.matmul, [(512, 1024), (1024, 768)]),
        (lambda x: ops.softmax(x, axis=1), [(1024, 256)]),
        (ops.scaled_dot_product_attention, [(2, 1024, 64)] * 3),
        (lambda x: ops.conv2d(x, np.ones((64, 64, 3, 3), "float32")), [(1, 64, 58, 58)]),
    ],
)
def test_a_schedule_for_one_cache_is_accepted_with_another(function, shapes):
    kernel = plan(tvmops.trace(function, *map(Spec, shapes))).calls[-1].kernel
    target = resolve_target("llvm:znver2")
    small, large = (
        default_schedule(kernel, Machine(replace(target, own_l2_bytes=kib << 10), 2))
        for kib in (256, 2048)
    )
    assert object_name(small) != object_name(large)
    ours, theirs = ({t.name: t for t in alternatives(each.template)} for each in (small, large))
    for name, template in ours.items():
        assert template.space() == theirs[name].space()
        assert template.accepts(theirs[name].default())
        assert theirs[name].accepts(template.default())
