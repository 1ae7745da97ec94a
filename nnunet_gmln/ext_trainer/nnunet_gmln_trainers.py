"""Set `nnUNet_extTrainer` to this folder where the start-up hook cannot run."""

from nnunet_gmln.trainers import __getattr__  # noqa: F401
