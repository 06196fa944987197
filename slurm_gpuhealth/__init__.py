"""GPU health checks, failure triage and node recovery for Slurm."""

__version__ = "0.2.0"
