"""Sets the company up once through the services, and after that by repeating their SQL, ten times faster."""

import pickle

from django.db import connection

from core.models import ChangeRecord, Installation, User
from tests.company import Company

recording = {}


def new_company(clock):
    # Rows that are there already would have taken the recorded ids.
    if any(model.objects.exists() for model in (ChangeRecord, Installation, User)):
        return Company(clock)
    if not recording:
        return record(clock)
    with connection.cursor() as cursor:
        for statement, values, many in recording["writes"]:
            (cursor.executemany if many else cursor.execute)(statement, values)
            if cursor.description:
                cursor.fetchall()
    company = Company.__new__(Company)
    vars(company).update(pickle.loads(recording["rows"]), clock=clock)
    return company


def record(clock):
    writes = []

    def note(execute, statement, values, many, context):
        result = execute(statement, values, many, context)
        if statement.startswith(("INSERT", "UPDATE", "DELETE")):
            writes.append((statement, values, many))
        return result

    with connection.execute_wrapper(note):
        company = Company(clock)
    recording.update(writes=writes, rows=pickle.dumps(vars(company) | {"clock": None}))
    return company
