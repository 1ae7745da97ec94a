"""Whole jobs built on nnU-Net's commands: cross-validation, comparison, benchmark and demo."""
