"""The terminal client. It speaks only HTTP, and imports nothing of the server, so that it starts at once."""

COMMANDS = ("login", "submit", "jobs", "why", "logs", "cancel")
