"""Simulates a job log on a fleet under each policy. docs/replay.md has the method."""
