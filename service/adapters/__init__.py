"""Serving agents that were written for something else."""
