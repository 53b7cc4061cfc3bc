"""Backups: one zip file, alike for SQLite and PostgreSQL, that this and every later release can restore."""
