"""A subject whose candidates do what they are told. The worker imports it from here."""

import os
import signal
import time
from dataclasses import dataclass

from surefoot.devices import INTERPRETER
from surefoot.tuning.subject import Candidate, Trial
from surefoot.tuning.timing import Time


@dataclass(frozen=True)
class Scripted:
    """``script`` pairs each name with its µs on two workloads, or with a way to fail."""

    script: tuple
    gpu, title, bucket = INTERPRETER, "scripted", "any"

    def candidates(self):
        return [Candidate(name) for name, _ in self.script]

    def try_out(self, default, candidate, device):
        script = dict(self.script)
        if script[candidate] == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if script[candidate] == "hang":
            time.sleep(600)
        if script[candidate] == "wrong":
            raise ValueError("wrong numbers")
        return Trial(*([Time(us, 0.99 * us, 1.01 * us) for us in script[name]] for name in (default, candidate)))


def scripted(default=(10, 100), **others):
    return Scripted((("default", default), *others.items()))
