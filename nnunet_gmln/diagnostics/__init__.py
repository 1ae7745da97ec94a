"""Commands that examine an installation or a machine: doctor, check-gpu, benchmark and demo."""
