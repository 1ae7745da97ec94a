"""The settings of the whole process: who makes them, and that threads stop spinning when cores are scarce."""

import os
import subprocess
import sys
from threading import Event

import pytest

from nnunet_gmln.runtime import threads

CALLS_A_NETWORK = """
import sys, torch
from nnunet_gmln.architectures import HMNet
HMNet(1, 2)(torch.zeros(1, 1, 16, 16, 16))
sys.exit(any(name.startswith("nnunet_gmln.runtime") for name in sys.modules))
"""


def test_calling_a_network_changes_nothing_in_the_process():
    assert subprocess.run([sys.executable, "-c", CALLS_A_NETWORK], check=False).returncode == 0


def test_the_idle_team_stays_while_threads_queue_for_cores():
    now = queued = 0.0
    teams, kept = [], []
    watcher = threads._Watcher(lambda: now, lambda: queued, teams.append)
    for waiting_threads in [0] * 3 + [1] * 3 + [0] * 7:
        now, queued = now + 0.25, queued + 0.25 * waiting_threads
        watcher.look()
        kept.append(sum(not dismissal.is_set() for dismissal in teams))
    assert kept == [0] * 3 + [1] * 7 + [0] * 3


@pytest.mark.skipif(threads._openmp() is None, reason="needs GNU OpenMP")
def test_the_idle_team_is_larger_than_the_machine():
    before, seen, dismissal = set(os.listdir("/proc/self/task")), set(), Event()
    dismissal.wait = lambda: seen.update(os.listdir("/proc/self/task"))
    threads._start_idle_team(dismissal).join()
    assert len(seen - before) > os.cpu_count()
