"""Compares whatever nnU-Net results a dataset has."""
