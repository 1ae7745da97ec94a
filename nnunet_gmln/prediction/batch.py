"""Many cases: the next is read and the last is written while the network runs, and a bad one stops no other."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from nnunet_gmln.errors import InputError
from nnunet_gmln.prediction.outputs import OutputFolder
from nnunet_gmln.prediction.segmenter import Prepared, Segmenter
from nnunet_gmln.scans.cases import Case
from nnunet_gmln.scans.checking import CaseError

_CASES_IN_FLIGHT = {"cuda": 3, "cpu": 1}


@dataclass
class Outcome:
    predicted: list[str] = field(default_factory=list)
    already_done: list[str] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def noting_failure(self, case: Case) -> Iterator[None]:
        try:
            yield
        except CaseError as error:
            self.failures[case.name] = str(error)
        except (InputError, OSError, MemoryError) as error:
            self.failures[case.name] = f"{case.name}: {error}"


def predict_cases(
    segmenter: Segmenter, cases: Sequence[Case], output: OutputFolder, progress: Callable[[float, int], None]
) -> Outcome:
    """`progress` gets the cases done, with a fraction for the current one, and their total."""
    outcome, pending = Outcome(), []
    for case in cases:
        with outcome.noting_failure(case):
            if output.is_done(case):
                outcome.already_done.append(case.name)
            else:
                pending.append(case)

    def write(case: Case, prepared: Prepared, logits: Tensor) -> None:
        with outcome.noting_failure(case):
            output.write(case, segmenter.finish(prepared, logits, probabilities=output.probabilities))
            outcome.predicted.append(case.name)

    def report(index: int, done: int, total: int) -> None:
        progress(index + done / total, len(pending))

    in_flight = _CASES_IN_FLIGHT[segmenter.device.type]
    with ThreadPoolExecutor(in_flight) as readers, ThreadPoolExecutor(in_flight) as writers:
        reads = deque(readers.submit(segmenter.prepare, case) for case in pending[:in_flight])
        writes: deque[Future[None]] = deque()
        for index, case in enumerate(pending):
            reads.extend(readers.submit(segmenter.prepare, c) for c in pending[index + in_flight :][:1])
            with outcome.noting_failure(case):
                prepared = reads.popleft().result()
                logits = segmenter.logits(prepared, partial(report, index), len(pending) - index)
                writes.append(writers.submit(write, case, prepared, logits))
            if len(writes) > in_flight:
                writes.popleft().result()
        for written in writes:
            written.result()
    output.write_volumes(without=outcome.failures)
    return outcome
