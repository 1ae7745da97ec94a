"""Scans as they leave the scanner: on different grids, moved against each other, and with the skull."""

from nnunet_gmln.scans.raw.preparation import RawScan, prepare_raw

__all__ = ["RawScan", "prepare_raw"]
