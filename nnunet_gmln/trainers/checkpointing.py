"""Stock's checkpoint, with only tensors and plain values, and our own entry beside it."""

from pathlib import Path
from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from nnunet_gmln.results.checkpoints import CHECKPOINT_FORMAT, OUR_KEY, read_checkpoint, with_plain_numbers


def checkpoint_of(trainer: nnUNetTrainer, **ours: Any) -> dict[str, Any]:
    finished_epochs = trainer.current_epoch + 1
    plain = {
        "optimizer_state": trainer.optimizer.state_dict(),
        "grad_scaler_state": trainer.grad_scaler and trainer.grad_scaler.state_dict(),
        "logging": {key: values[:finished_epochs] for key, values in trainer.logger.get_checkpoint().items()},
        "_best_ema": trainer._best_ema,
        "current_epoch": finished_epochs,
        "init_args": trainer.my_init_kwargs,
        "trainer_name": type(trainer).__name__,
        "inference_allowed_mirroring_axes": trainer.inference_allowed_mirroring_axes,
        OUR_KEY: {"format": CHECKPOINT_FORMAT, **ours},
    }
    return {"network_weights": trainer.network.state_dict(), **with_plain_numbers(plain)}


def restore(trainer: nnUNetTrainer, path: Path) -> None:
    checkpoint = read_checkpoint(path, mapped=False)
    trainer.network.load_state_dict(checkpoint["network_weights"])
    trainer.optimizer.load_state_dict(checkpoint["optimizer_state"])
    if checkpoint["grad_scaler_state"] and trainer.grad_scaler:
        trainer.grad_scaler.load_state_dict(checkpoint["grad_scaler_state"])
    trainer.logger.load_checkpoint(checkpoint["logging"])
    trainer.current_epoch, trainer._best_ema = checkpoint["current_epoch"], checkpoint["_best_ema"]
    trainer.inference_allowed_mirroring_axes = checkpoint["inference_allowed_mirroring_axes"]
