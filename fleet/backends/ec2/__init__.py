"""Instances at AWS EC2, on demand and spot."""
