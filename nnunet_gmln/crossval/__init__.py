"""Trains several contenders on the same folds and budget, on this machine or through Slurm."""
