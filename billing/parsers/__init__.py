"""Parses the rows of an invoice file, in any of its formats, into items and their lines."""
