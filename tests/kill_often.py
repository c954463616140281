"""Run a `uda-nb` command unbroken, and again with `kill -9` at random moments of every phase until it ends.

Each attempt is a fork of this process, which spares it the seconds that importing takes.
"""

import os
import random
import signal
import sys
import threading
from collections import Counter
from functools import wraps
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # the optimisers import it on first use

from uda_nb import cli
from uda_nb.training import experiment, loop

KILLS_PER_PHASE = 2
folder, words = Path(sys.argv[1]), sys.argv[2:]
chance, kills = random.Random(0), Counter()


def watch(owner, name, phase_of, odds):
    """At random calls of `owner.name`, note the phase and die: during the call, or as soon as it returns."""
    original = getattr(owner, name)

    @wraps(original)
    def watched(*arguments, **options):
        phase = phase_of(*arguments)
        if not phase or kills[phase] >= KILLS_PER_PHASE or (kills[phase] and chance.random() > odds):
            return original(*arguments, **options)
        (folder / "next phase").write_text(phase)  # an earlier timer may strike at any moment
        (folder / "next phase").replace(folder / "phase")
        threading.Timer(chance.uniform(0, 0.02), os.kill, (os.getpid(), signal.SIGKILL)).start()
        original(*arguments, **options)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, watched)


def writing(path, _):
    return (
        "sharing" if path.parent.name == "stages" else "checkpointing" if "checkpoint" in path.name else None
    )


def attempt(out_dir, deadly):
    """Return whether the command reached its end."""
    chance.seed(chance.random())
    if not os.fork():
        torch.set_num_threads(1)
        if deadly:
            loop.Loop.checkpoint_seconds = 0
            watch(np, "save", lambda *_: "preparing", 0.2)
            watch(loop, "take_step", lambda _, stage, index: (index or stage.steps == 1) and stage.name, 0.4)
            watch(Path, "write_bytes", writing, 0.2)
            watch(experiment, "score_case", lambda *_: "scoring", 0.5)
        cli.app([*words, "--out-dir", str(folder / out_dir)], standalone_mode=False)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    assert status in (0, -signal.SIGKILL)
    return status == 0


assert attempt("unbroken", deadly=False)
while not attempt("killed", deadly=True):
    kills[phase := (folder / "phase").read_text()] += 1
    print("killed in", phase, flush=True)
