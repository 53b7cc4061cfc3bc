"""Measured use: from readings to runs, the price of idleness, and right-sizing."""
