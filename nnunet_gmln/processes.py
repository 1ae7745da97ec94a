"""The cores that a process may use, and children that leave nothing behind."""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def end_with_parent() -> None:
    """Ends this process and its children when standard input closes; the parent holds the other end."""

    def wait() -> None:
        if sys.platform == "win32":  # where a pending read makes the loading of NumPy's libraries hang
            import _winapi
            import msvcrt

            with suppress(OSError):  # a closed pipe
                while True:
                    _winapi.PeekNamedPipe(msvcrt.get_osfhandle(0))
                    time.sleep(0.2)
        else:
            os.read(0, 1)
        kill_tree(os.getpid())

    threading.Thread(target=wait, daemon=True).start()


def kill_tree(pid: int) -> None:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.Error):
                process.kill()


def last_line(log: Path) -> str:
    lines = log.read_text(errors="replace").strip().splitlines() if log.is_file() else []
    return lines[-1].strip() if lines else "no output"
