"""Templates whose candidates misbehave on purpose. The tuner's workers import them from here."""

from tvmops.core.errors import Unsupported
from tvmops.ir import index as ix
from tvmops.ir.rewrite import substitute
from tvmops.ir.scalar import call, select
from tvmops.schedules.cpu.elementwise import Elementwise
from tvmops.schedules.emit.builder import Builder

_DELAYS = {"slow": 1 << 16, "slower": 1 << 19, "hangs": 1 << 56}
_FACTORS = {"wrong": 1.001, "8 eps off": 1 + 8 * 2**-23, "64 eps off": 1 + 64 * 2**-23}


class Faulty(Elementwise):
    """The first mode is the default."""

    name = "faulty"
    modes = ("slow", "wrong", "loses NaN", "skips one", "crashes", "hangs", "refuses", "fast")

    def space(self):
        return {"mode": self.modes}

    def default(self):
        return {"mode": self.modes[0]}

    def phases(self, knobs):
        b, stage, mode = Builder(self.machine), self.stage, knobs["mode"]
        out, body = stage.out, stage.body
        if mode == "refuses":
            raise Unsupported("these knobs cannot be built")
        if mode in _DELAYS:
            # No compiler can shorten this recurrence.
            with b.loop(_DELAYS[mode]) as step:
                b.store(out, step % 2, call("sqrt", out[ix.index(0)] * out[ix.index(1)] + 1))
        if mode == "crashes":
            b.store(out, 1 << 55, out[ix.index(0)])
        bodies = {"loses NaN": select(call("isnan", body), 0.0, body)}
        bodies |= {name: body * factor for name, factor in _FACTORS.items()}
        with b.loop(out.size - (mode == "skips one")) as n:
            b.store(out, n, substitute(bodies.get(mode, body), {stage.axes[0]: n}))
        return [b.finish(out)]


class AllWrong(Faulty):
    modes = ("fast", "wrong")


class AllSlow(Faulty):
    """It accepts a record of the fast mode, but its search never finds that."""

    modes = ("slower", "slow", "fast")

    def sample(self, rng):
        return {"mode": "slow"}

    def mutate(self, knobs, rng):
        return {"mode": "slow"}
