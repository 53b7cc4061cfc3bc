from django.dispatch import Signal

# Sent inside the changing transaction, with `instance`, `by`, `now` and `fields` (the names that changed).
# A receiver may refuse the change by raising ValidationError.
changed = Signal()
