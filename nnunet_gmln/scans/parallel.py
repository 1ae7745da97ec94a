"""Runs one job a case on several cores. Threads suffice, as reading, NumPy and SciPy release the GIL."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from nnunet_gmln.errors import InputError
from nnunet_gmln.processes import usable_cores

_MAX_DEFAULT_WORKERS = 8

Progress = Callable[[int, int], None]  # cases done, cases in all


def map_cases[Item, Result](
    job: Callable[[Item], Result],
    items: Sequence[Item],
    workers: int | None = None,
    progress: Progress | None = None,
) -> tuple[list[Result], list[InputError]]:
    """The results of the good cases and the errors of the bad ones, both in order."""

    def attempt(item: Item) -> Result | InputError:
        try:
            return job(item)
        except InputError as error:
            # The traceback would keep the case's voxels alive.
            error.__cause__ = error.__context__ = None
            return error.with_traceback(None)

    results, errors = [], []
    with ThreadPoolExecutor(workers or min(usable_cores(), _MAX_DEFAULT_WORKERS)) as pool:
        try:
            outcomes: Iterator[Result | InputError] = pool.map(attempt, items)
            for done, outcome in enumerate(outcomes, start=1):
                if isinstance(outcome, InputError):
                    errors.append(outcome)
                else:
                    results.append(outcome)
                if progress:
                    progress(done, len(items))
        finally:
            pool.shutdown(cancel_futures=True)
    return results, errors
