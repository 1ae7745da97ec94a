"""What a job must say about itself to be put on trial."""

from abc import ABC, abstractmethod
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from nnunet_gmln.runtime.paths import RunPath, plain_path


class Probe(Protocol):
    """The workload, running on one path."""

    def warm_up(self) -> object:
        """One call as the job makes it, but on other input than `results` uses."""

    def results(self) -> dict[str, Tensor]:
        """What one call gives, by name, whatever was called before."""


class Workload(ABC):
    """One call that a job repeats: a training step or a batch of tiles. It is pickled for a child process."""

    trains: ClassVar[bool]

    def __init__(self, network: nn.Module, images: Tensor) -> None:
        self.network, self.images = network, images
        self.ruled_out: dict[str, str] = {}  # words of a path that this job cannot use, each with the reason

    @property
    def device(self) -> torch.device:
        return self.images.device

    @property
    def plain(self) -> RunPath:
        return plain_path(self.device, trains=self.trains)

    def identity(self) -> list[object]:
        """All that a verdict depends on, apart from the machine. The weights are no part of it."""
        shapes = [list(parameter.shape) for parameter in self.network.parameters()]
        return [self.trains, repr(self.network), shapes, list(self.images.shape)]

    @abstractmethod
    def probe(self, path: RunPath) -> Probe: ...
