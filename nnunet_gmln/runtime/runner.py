"""Runs a job on its chosen path, and on the next best if that fails after all."""

from collections.abc import Callable

import torch

from nnunet_gmln.errors import InputError
from nnunet_gmln.runtime.allocator import limit_heap
from nnunet_gmln.runtime.choice import Choice, Report
from nnunet_gmln.runtime.examination import described
from nnunet_gmln.runtime.graphs import RecordingFailed
from nnunet_gmln.runtime.paths import VARIABLE, RunPath
from nnunet_gmln.runtime.verdicts import Outcome


class Runner[Running]:
    """`start` makes what runs on a path. `free_memory` says whether it has freed any."""

    def __init__(
        self,
        choice: Choice,
        start: Callable[[RunPath], Running],
        report: Report,
        free_memory: Callable[[], bool] = bool,
    ) -> None:
        self._paths, self._verdict = list(choice.paths), choice.verdict
        self._start, self._report, self._free_memory = start, report, free_memory
        self._running: Running | None = None

    @property
    def path(self) -> RunPath:
        return self._paths[0]

    def run[Result](self, call: Callable[[Running], Result]) -> Result:
        while True:
            try:
                if self._running is None:
                    self._running = self._start(self.path)
                result = call(self._running)
                break
            except RecordingFailed as error:
                raise self._without_graphs_next_time(error) from None
            except Exception as error:  # compilers and drivers raise all kinds
                if isinstance(error, torch.OutOfMemoryError) and self._free_memory():
                    continue
                if len(self._paths) == 1 or isinstance(error, InputError):
                    raise
                self._report(f"Going on with {self._paths[1]}, since {self.path} failed: {described(error)}")
                del self._paths[0]
                self.stop()
        limit_heap()
        return result

    def stop(self) -> None:
        """Frees graphs and their memory. Another call starts the path again."""
        self._running = None

    def _without_graphs_next_time(self, error: Exception) -> InputError:
        """A broken recording leaves the stream and the allocator in a state that cannot be trusted."""
        advice = f"Remove graphs from {VARIABLE}"
        if self._verdict is not None:
            advice = "Run the command again (to resume training, with --c)"
            for path in [path for path in self._verdict.outcomes if path.graphs]:
                self._verdict.record(path, Outcome(problem=str(error)[:300]))
        return InputError(f"{error} This process cannot go on safely. {advice}, and it will do without.")
