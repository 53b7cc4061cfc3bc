"""Reads a user's sbatch script. Whatever cannot be read raises BadValue, with a message for the user."""
