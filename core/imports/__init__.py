"""The import framework: unpack, decode, find the table, read its values, preview, apply.

An app registers an `Importer` for each kind of file. docs/files.md describes what users see.
"""
