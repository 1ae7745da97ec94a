"""Many cases: the next is read and the last is written while the network runs, and a bad one stops no other."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from nnunet_gmln.prediction.ensemble import EnsembleOutput
from nnunet_gmln.prediction.outputs import OutputFolder
from nnunet_gmln.prediction.receipts import inputs_of
from nnunet_gmln.prediction.segmenter import Prepared, Segmenter
from nnunet_gmln.scans.cases import Case
from nnunet_gmln.scans.checking import CaseError, as_case_error

_CASES_IN_FLIGHT = {"cuda": 3, "cpu": 1}


@dataclass
class Outcome:
    predicted: list[str] = field(default_factory=list)
    already_done: list[str] = field(default_factory=list)
    failures: dict[str, CaseError] = field(default_factory=dict)
    flags: dict[str, Sequence[str]] = field(default_factory=dict)
    repairs: dict[str, Sequence[str]] = field(default_factory=dict)

    @contextmanager
    def noting_failure(self, case: Case) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures[case.name] = as_case_error(case.name, error)


def predict_cases(
    segmenter: Segmenter, cases: Sequence[Case], output: OutputFolder, progress: Callable[[float, int], None]
) -> Outcome:
    """`progress` gets the cases done, with a fraction for the current one, and their total."""
    outcome, pending, inputs = Outcome(), [], {}
    for case in cases:
        with outcome.noting_failure(case):
            if output.is_done(case):
                outcome.already_done.append(case.name)
            else:
                pending.append(case)

    def read(case: Case) -> Prepared:
        inputs[case.name] = inputs_of(case)
        return segmenter.prepare(segmenter.intake.from_case(case))

    def write(case: Case, prepared: Prepared, logits: EnsembleOutput) -> None:
        with outcome.noting_failure(case):
            result = segmenter.finish(prepared, logits, probabilities=output.probabilities)
            output.write(case, prepared.admitted, result, inputs[case.name])
            outcome.predicted.append(case.name)
            if result.repairs:
                outcome.repairs[case.name] = result.repairs

    def report(index: int, done: int, total: int) -> None:
        progress(index + done / total, len(pending))

    in_flight = _CASES_IN_FLIGHT[segmenter.device.type]
    with ThreadPoolExecutor(in_flight) as readers, ThreadPoolExecutor(in_flight) as writers:
        reads = deque(readers.submit(read, case) for case in pending[:in_flight])
        writes: deque[Future[None]] = deque()
        for index, case in enumerate(pending):
            reads.extend(readers.submit(read, each) for each in pending[index + in_flight :][:1])
            with outcome.noting_failure(case):
                prepared = reads.popleft().result()
                logits = segmenter.run(prepared, partial(report, index), len(pending) - index)
                writes.append(writers.submit(write, case, prepared, logits))
            if len(writes) > in_flight:
                writes.popleft().result()
        for written in writes:
            written.result()
    flags = output.write_tables(without=outcome.failures)
    outcome.flags = {case.name: flags[case.name] for case in cases if flags.get(case.name)}
    return outcome
