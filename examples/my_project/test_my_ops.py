from my_ops import soft_cap

from tvmops.harness import Executor, check_op


def test_soft_cap(target):
    check_op(soft_cap, targets=target)


def test_soft_cap_has_not_changed(target, golden):
    golden(Executor(soft_cap, (4, 33), {"limit": 2.0}, target=target))
