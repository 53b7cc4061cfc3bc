from django.db import models

from core.encryption import EncryptedTextField


class IdempotencyRecord(models.Model):
    """A write request that has been received, with its answer for when it is sent again."""

    key = models.CharField(max_length=64, primary_key=True, help_text="A digest of the user and their key.")
    fingerprint = models.CharField(max_length=64, help_text="A digest of what was sent.")
    received_at = models.DateTimeField(db_index=True)
    status = models.PositiveSmallIntegerField(null=True, help_text="Null while the request is running.")
    answer = EncryptedTextField(default="", help_text="JSON. It is encrypted, since it may hold a new token.")
    answer_expires_at = models.DateTimeField(null=True, help_text="Null: it is kept as long as the record.")

    def __str__(self) -> str:
        return self.key
