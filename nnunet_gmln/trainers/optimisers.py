"""Optimisers and schedules. All skip a step on the device when `found_inf` is set, as fused ones do."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from nnunet_gmln.plans_templates.recipe import Recipe

_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def learning_rate_at(step: int, recipe: Recipe, steps_per_epoch: int) -> float:
    """A pure function of the step, so that a resumed run needs no saved schedule."""
    total = recipe.epochs * steps_per_epoch
    warmup = round(recipe.warmup_fraction * total)
    if step < warmup:
        return recipe.learning_rate * (step + 1) / warmup
    if recipe.schedule == "constant":
        return recipe.learning_rate
    if recipe.schedule == "trapezoid":
        return recipe.learning_rate * min(1, 2 * (total - step) / (total - warmup))
    if recipe.schedule == "poly_by_epoch":
        step = max(warmup, step - step % steps_per_epoch)
    return recipe.learning_rate * (1 - (step - warmup) / (total - warmup)) ** 0.9


def set_rate(optimiser: torch.optim.Optimizer, rate: float | Tensor) -> None:
    for group in optimiser.param_groups:
        group["lr"] = rate


class Schedule:
    """A recipe's rates, in the place of nnU-Net's scheduler. The trainer also sets them before each step."""

    def __init__(self, optimizer: torch.optim.Optimizer, recipe: Recipe) -> None:
        assert isinstance(recipe.steps_per_epoch, int)
        self.optimizer, self.recipe, self._steps_per_epoch = optimizer, recipe, recipe.steps_per_epoch

    def step(self, epoch: int) -> None:
        self.set_step(epoch * self._steps_per_epoch)

    def set_step(self, step: int) -> None:
        set_rate(self.optimizer, learning_rate_at(step, self.recipe, self._steps_per_epoch))


def clip_gradients(parameters: list[Any], largest_norm: float) -> Tensor:
    """Returns their norm. One layer's NaN is kept from the others, so that a trial can name it."""
    norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
    nn.utils.clip_grads_with_norm_(parameters, largest_norm, norm.nan_to_num(0, 0))
    return norm


def build_optimiser(network: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    if recipe.optimizer == "muon":
        return Muon(network, recipe)
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimizer == "sgd":
        sgd = torch.optim.SGD(
            network.parameters(), rate, momentum=0.99, weight_decay=decay, nesterov=True, fused=True
        )
        for parameter in network.parameters():  # a skipped first step would leave them uninitialised
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    adam = torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam
    return adam(
        network.parameters(),
        rate,
        weight_decay=decay,
        fused=True,
        capturable=next(network.parameters()).is_cuda,
    )


class _Kernels(NamedTuple):
    """Parameters of one shape."""

    parameters: list[Any]
    output_axis: int

    @property
    def size(self) -> int:
        return len(self.parameters) * self.parameters[0].numel()

    def outputs_first(self, flat: Tensor) -> Tensor:
        return flat.view(-1, *self.parameters[0].shape).transpose(1, 1 + self.output_axis)


class Muon(torch.optim.Optimizer):
    """Orthogonalised Nesterov momentum for kernels as (out, rest) matrices, and AdamW for everything else.

    The Dice of a tiny region has a huge gradient. Clipping at a low `gradient_norm` gives each batch the same say.
    It is done here, so that it also holds in a step that a subclass has written.
    `torch.optim.Muon` takes neither kernels nor `found_inf`, and handles one matrix at a time.
    """

    _step_supports_amp_scaling = True
    found_inf: Tensor | None = None
    precision = torch.float32  # of the Newton-Schulz iteration

    def __init__(self, network: nn.Module, recipe: Recipe) -> None:
        weight_decay = recipe.weight_decay
        owners = {
            parameter: module
            for module in network.modules()
            for parameter in module.parameters(recurse=False)
        }
        by_kind: dict[tuple[Any, ...], list[nn.Parameter]] = defaultdict(list)
        for parameter, module in owners.items():
            output_axis = int(isinstance(module, nn.ConvTranspose3d) and parameter.ndim > 1)
            outputs = parameter.shape[output_axis]
            is_matrix = min(outputs, parameter.numel() // outputs) >= recipe.muon_min_side
            if is_matrix and getattr(module, "groups", 1) == 1:
                by_kind[output_axis, parameter.shape, weight_decay].append(parameter)
            else:
                by_kind[None, None, weight_decay if parameter.ndim > 1 else 0.0].append(parameter)
        groups = [
            {"params": parameters, "output_axis": axis, "weight_decay": decay}
            for (axis, _, decay), parameters in by_kind.items()
        ]
        settings = {
            "lr": recipe.learning_rate,
            "fused": True,
            "muon_momentum": recipe.muon_momentum,
            "gradient_norm": recipe.muon_gradient_norm,
        }
        super().__init__(groups, settings)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if self.defaults["gradient_norm"]:
            everything = [parameter for group in self.param_groups for parameter in group["params"]]
            clip_gradients(everything, self.defaults["gradient_norm"])
        alike: dict[tuple[Any, ...], list[_Kernels]] = defaultdict(list)
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if parameters and group["output_axis"] is None:
                self._adamw_step(parameters, group)
            elif parameters:
                alike[group["lr"], group["weight_decay"]].append(_Kernels(parameters, group["output_axis"]))
        for (rate, decay), groups in alike.items():
            self._muon_step(groups, rate, decay)

    def _state(self, parameters: list[Tensor], key: str) -> list[Tensor]:
        for parameter in parameters:
            if key not in self.state[parameter]:
                self.state[parameter][key] = parameter.new_zeros(() if key == "step" else parameter.shape)
        return [self.state[parameter][key] for parameter in parameters]

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            self._state(parameters, "exp_avg"),
            self._state(parameters, "exp_avg_sq"),
            [],
            self._state(parameters, "step"),
            fused=True,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            maximize=False,
        )

    def _muon_step(self, groups: list[_Kernels], rate: float | Tensor, decay: float) -> None:
        """All kernels are laid end to end, so that each pass over them is one launch."""
        parameters = [parameter for group in groups for parameter in group.parameters]
        buffers = self._state(parameters, "momentum")
        gradients, previous, weights = (
            torch.cat([tensor.reshape(-1) for tensor in tensors])
            for tensors in ([parameter.grad for parameter in parameters], buffers, parameters)
        )
        momentum = gradients.add(previous, alpha=self.defaults["muon_momentum"])
        update = gradients.add_(momentum, alpha=self.defaults["muon_momentum"])
        parts = update.split([group.size for group in groups])
        _orthogonalise_(
            [group.outputs_first(part) for group, part in zip(groups, parts, strict=True)], self.precision
        )
        updated = update.add_(weights, alpha=decay).mul_(-rate).add_(weights)
        if self.found_inf is not None:
            skip = self.found_inf > 0
            updated, momentum = weights.where(skip, updated), previous.where(skip, momentum)
        sizes = [parameter.numel() for parameter in parameters]
        targets, values = [*parameters, *buffers], [*updated.split(sizes), *momentum.split(sizes)]
        torch._foreach_copy_(targets, [value.view_as(t) for value, t in zip(values, targets, strict=True)])


def _orthogonalise_(batches: list[Tensor], precision: torch.dtype) -> None:
    """Replaces each kernel of some [kernels, out, ...] by its update.

    Columns of zeros change nothing, so a GPU takes all matrices with the same shorter side as one padded batch.
    """
    together: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for batch in batches:
        matrices = batch.flatten(2)
        wide = matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices
        together[wide.shape[1:] if wide.is_cpu else wide.shape[1:2]].append((batch, wide))
    for members in together.values():
        counts, longest = [len(wide) for _, wide in members], max(wide.shape[2] for _, wide in members)
        padded = batches[0].new_zeros(
            sum(counts), members[0][1].shape[1], -(-longest // 8) * 8, dtype=precision
        )
        for (_, wide), rows in zip(members, padded.split(counts), strict=True):
            rows[..., : wide.shape[2]] = wide
        for (batch, wide), rows in zip(members, _newton_schulz(padded).split(counts), strict=True):
            result = rows[..., : wide.shape[2]]
            result = result if wide.shape[1] == batch.shape[1] else result.mT
            torch.mul(result.unflatten(2, batch.shape[2:]), 0.2 * wide.shape[2] ** 0.5, out=batch)


def _newton_schulz(wide: Tensor) -> Tensor:
    """Brings the singular values of each matrix in a batch close to 1."""
    x = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
