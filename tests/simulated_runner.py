"""Stands in for the tuner's workers, with times that a test chooses."""

import contextlib
import pickle

from tvmops.tune import api
from tvmops.tune.measurement import CallFailed, Measurement, Timed
from tvmops.tune.tasks import FINAL_ROUNDS


class SimulatedRunner(contextlib.AbstractContextManager):
    """`seconds(schedule)` may raise `CallFailed`. Requests end one at a time, the oldest first.

    A schedule goes into `timed` on its first trial, and into `retimed` on any other.
    """

    devices = 1

    def __init__(self, monkeypatch, seconds, peaks=None, slots=4):
        self.seconds, self.peaks, self.slots = seconds, peaks, slots
        self.waiting, self.timed, self.finals, self.most_waiting = [], [], [], 0
        self.retimed, self._names = [], set()
        monkeypatch.setattr(api, "_runner", lambda *_: self)

    def __exit__(self, *_):
        self.drop()

    @property
    def room(self):
        return max(0, self.slots - len(self.waiting))

    def submit(self, request):
        self.waiting.append(request)
        self.most_waiting = max(self.most_waiting, len(self.waiting))

    def drop(self):
        self.waiting.clear()

    def finished(self, until):
        request = self.waiting.pop(0)
        schedules = [pickle.loads(entry.schedule) for entry in request.entries]
        for entry, schedule in zip(request.entries[1:], schedules[1:]):
            if request.rounds == FINAL_ROUNDS:
                self.finals.append(schedule)
            else:
                (self.retimed if entry.name in self._names else self.timed).append(schedule)
                self._names.add(entry.name)
        try:
            times = [Timed([self.seconds(s)] * request.rounds, 0.0) for s in schedules]
        except CallFailed as failure:
            return [(request, failure)]
        return [(request, Measurement(times, self.peaks if request.wants_peaks else None))]
