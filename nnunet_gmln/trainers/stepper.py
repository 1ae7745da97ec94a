"""Runs a trainer's steps on the chosen path, and follows whatever the trainer changes meanwhile."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from nnunet_gmln.runtime.choice import Report, choose
from nnunet_gmln.runtime.paths import RunPath
from nnunet_gmln.runtime.runner import Runner
from nnunet_gmln.trainers.step import Learner, Steps
from nnunet_gmln.trainers.step_trial import TrainingStep

# A start that is a mistake shows within a few epochs, so slow trials such as compiling wait until then.
_STEPS_BEFORE_SLOW_TRIALS, _SECONDS_OF_A_SLOW_TRIAL = 2500, 30


class Stepper:
    """The path is chosen at the first step, by a trial on its batch, and again if a part has been replaced."""

    def __init__(
        self, steps_to_come: Callable[[], int], report: Report, free_memory: Callable[[], bool]
    ) -> None:
        self._steps_to_come, self._report, self._free_memory = steps_to_come, report, free_memory
        self._learner: Learner | None = None
        self._runner: Runner[Steps] | None = None
        self._recorded_numbers: list[Any] = []
        self._chosen: RunPath | None = None
        self._steps = 0
        self.path_in_words = ""

    def train(self, learner: Learner, batch: dict[str, Any]) -> dict[str, Tensor]:
        tensors = _on_device(batch, learner.device)
        self._steps += 1
        if self._steps == _STEPS_BEFORE_SLOW_TRIALS:
            self._choose(learner, tensors)
        loss, skipped = self._runner_for(learner, tensors).run(lambda steps: steps.train(*tensors))
        return {"loss": loss, "skipped": skipped}

    def validate(self, learner: Learner, batch: dict[str, Any]) -> dict[str, Tensor]:
        tensors = _on_device(batch, learner.device)
        loss, counts, _ = self._runner_for(learner, tensors).run(lambda steps: steps.validate(*tensors))
        return {"loss": loss, **dict(zip(("tp_hard", "fp_hard", "fn_hard"), counts, strict=True))}

    def stop(self) -> None:
        if self._runner is not None:
            self._runner.stop()

    def _choose(self, learner: Learner, batch: Sequence[Tensor]) -> None:
        workload = TrainingStep(learner, batch)
        longest = _SECONDS_OF_A_SLOW_TRIAL if self._steps < _STEPS_BEFORE_SLOW_TRIALS else inf
        choice = choose(workload, max(1, self._steps_to_come()), self._report, longest_trial=longest)
        if (learner, choice.paths[0]) == (self._learner, self._chosen):
            return
        self.path_in_words = f"Training runs as {choice.paths[0]}: {choice.reason}."
        if learner.device.type == "cuda" and "graphs" in workload.ruled_out:
            self.path_in_words += f" It is slower without graphs: {workload.ruled_out['graphs']}."
        self._report(self.path_in_words)
        self._learner, self._chosen = learner, choice.paths[0]
        self._runner = Runner(choice, partial(Steps, learner), self._report, self._free_memory)

    def _runner_for(self, learner: Learner, batch: Sequence[Tensor]) -> Runner[Steps]:
        if learner != self._learner:
            self.stop()
            self._choose(learner, batch)
        assert self._runner is not None
        if self._runner.path.graphs and (numbers := _python_numbers(learner)) != self._recorded_numbers:
            self._recorded_numbers = numbers
            self._runner.stop()
        return self._runner


def _python_numbers(learner: Learner) -> list[Any]:
    """The settings of the loss and the optimiser that a recording freezes, such as a weight that is ramped up."""
    holders = (
        [vars(module) for module in learner.loss.modules()] if isinstance(learner.loss, nn.Module) else []
    )
    return [
        repr(value)
        for holder in (*holders, *learner.optimizer.param_groups)
        for key, value in holder.items()
        if key not in ("lr", "params") and isinstance(value, int | float | tuple | list)
    ]


def _on_device(batch: dict[str, Any], device: torch.device) -> list[Tensor]:
    targets = batch["target"] if isinstance(batch["target"], list) else [batch["target"]]
    return [tensor.to(device, non_blocking=True) for tensor in (batch["data"], *targets)]


def on_host(outputs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The results of steps as stock's are, in NumPy. All tensors of a key are fetched at once."""
    fetched = [dict(output) for output in outputs]
    for key in outputs[0] if outputs else ():
        if all(isinstance(output.get(key), Tensor) for output in outputs):
            values = torch.stack([output[key].detach() for output in outputs]).cpu().numpy()
            for index, output in enumerate(fetched):
                output[key] = values[index, ...]
    return fetched
