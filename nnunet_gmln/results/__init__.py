"""The only code that knows a results folder: its names, its state, its checkpoints, and what a run was."""
