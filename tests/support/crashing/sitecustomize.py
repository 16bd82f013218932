"""On the PYTHONPATH of a coordinator, this kills it before its Nth call to the disk or database in saving rounds."""

import itertools
import os
import signal
import sys

if "fedge_coordinator" in sys.orig_argv:
    from fedge_coordinator.store.jobs import JobStore

    steps, commit = itertools.count(1), JobStore.commit

    def watch(frame, event, function):
        is_step = event == "c_call" and function.__name__ in ("link", "fsync", "unlink", "execute", "commit")
        if is_step and next(steps) == int(os.environ["CRASH_AT_STEP"]):
            os.kill(os.getpid(), signal.SIGKILL)

    def watched_commit(*arguments):
        sys.setprofile(watch)
        return commit(*arguments)

    JobStore.commit = watched_commit
