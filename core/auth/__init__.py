"""Single sign-on, password resets, limits on guessing, and the audit log's entries for signing in."""
