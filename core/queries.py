from datetime import datetime

from django.db.models import Q


def before(field: str, when: datetime) -> Q:
    """`field < when`, as the upper bound of a time range on a column that is never null.

    Written as a negation, for which SQLite uses no index. It would otherwise be free to start from this
    bound, which all of history passes, and not from the lower one.
    """
    return ~Q((f"{field}__gte", when))
