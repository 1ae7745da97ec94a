"""A training step as a workload for `runtime`'s trials. These change the learner, so they run in a child."""

import re
from collections.abc import Sequence
from copy import deepcopy

import torch
import torch.distributed as dist
from torch import Tensor, nn

from nnunet_gmln.runtime.graphs import Replayed
from nnunet_gmln.runtime.paths import RunPath
from nnunet_gmln.runtime.workload import Workload
from nnunet_gmln.trainers.optimisers import set_rate
from nnunet_gmln.trainers.step import Learner, Steps

_RATE = 1e-3
_STEPS_TO_FIND_A_LOSS_SCALE = 16


class TrainingStep(Workload):
    trains = True

    def __init__(self, learner: Learner, batch: Sequence[Tensor]) -> None:
        super().__init__(learner.network, batch[0])
        self.learner, self.batch = learner, batch
        if dist.is_initialized():
            self.ruled_out["graphs"] = "the ranks' messages are not recorded"
        elif learner.has_own_schedule:
            self.ruled_out["graphs"] = "a recording would freeze this scheduler"
        elif not isinstance(learner.loss, nn.Module):
            self.ruled_out["graphs"] = "a recording would freeze a loss that is not a module"
        elif not learner.skips_on_device:
            self.ruled_out["graphs"] = "a recording needs a fused optimiser"

    def identity(self) -> list[object]:
        loss = re.sub(r" at 0x\w+", "", repr(self.learner.loss))
        targets = [list(target.shape) for target in self.batch[1:]]
        return [*super().identity(), loss, type(self.learner.optimizer).__name__, targets]

    def probe(self, path: RunPath) -> "_StepProbe":
        return _StepProbe(self.learner, self.batch, path)


class _StepProbe:
    def __init__(self, learner: Learner, batch: Sequence[Tensor], path: RunPath) -> None:
        self._learner, self._batch, self._path = learner, batch, path
        self._other_batch = [-batch[0].flip(-1), *(target.flip(-1) for target in batch[1:])]
        self._initial = deepcopy(learner.network.state_dict())
        self._steps = Steps(learner, path)
        self._set_mode(training=False)
        for _ in range(Replayed.WARM_UP_CALLS + 1 if path.graphs else 0):
            self._steps.validate(*self._other_batch)
        self._set_mode(training=True)

    def warm_up(self) -> Sequence[Tensor]:
        set_rate(self._learner.optimizer, 0.0)
        return self._steps.train(*self._other_batch)

    def results(self) -> dict[str, Tensor]:
        network = self._learner.network
        self._reset()
        self._set_mode(training=False)
        validation_loss, _, logits = self._steps.validate(*self._batch)
        self._set_mode(training=True)
        set_rate(self._learner.optimizer, _RATE)
        for _ in range(_STEPS_TO_FIND_A_LOSS_SCALE if self._path.precision == "fp16" else 1):
            loss, skipped = self._steps.train(*self._batch)
            if not skipped:
                break
        parameters = dict(network.named_parameters())
        changes = [
            (parameter.detach() - self._initial[name]).norm() for name, parameter in parameters.items()
        ]
        return {
            "the output": logits,
            "the loss": loss,
            "the validation loss": validation_loss,
            **{f"the gradient of {name}": p.grad for name, p in parameters.items() if p.grad is not None},
            "the size of the update": torch.stack(changes).norm(),
        }

    def _reset(self) -> None:
        """In place, since a recording knows the addresses."""
        self._learner.network.load_state_dict(self._initial)
        for state in self._learner.optimizer.state.values():
            for value in state.values():
                if isinstance(value, Tensor):
                    value.zero_()
        torch.manual_seed(0)

    def _set_mode(self, *, training: bool) -> None:
        self._learner.network.train(training)
        for module in self._learner.network.modules():
            if isinstance(module, nn.modules.dropout._DropoutNd):  # each path would drop other values
                module.eval()
