"""Queries whose SQL is written once in a process: for a small read, that is most of the cost.

`prepared(Job).filter(team=team)` stands for `Job.objects.filter(team=team)`. Every use asks the database.
"""

from core.prepared.querysets import prepared, statement_of

__all__ = ["prepared", "statement_of"]
