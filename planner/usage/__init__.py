"""Measured GPU utilization: readings attributed to runs, the cost of idle time, and right-sizing."""
