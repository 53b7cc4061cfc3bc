from django.core.exceptions import ValidationError
from django.core.validators import MaxLengthValidator
from django.db import models

from core.encryption import EncryptedTextField, is_undecryptable
from core.models.accounts import Team, User

OTHER_KEY = "The address was stored under another secret key. Bring that key back, or enter it again."


class Notification(models.Model):
    user = models.ForeignKey(User, models.CASCADE, related_name="notifications")
    title = models.CharField(max_length=300)
    body = models.TextField(blank=True)
    path = models.CharField(max_length=200)
    created_at = models.DateTimeField()
    read_at = models.DateTimeField(null=True)

    class Meta:
        ordering = ["-pk"]
        indexes = [models.Index(fields=["user", "read_at"])]

    def __str__(self) -> str:
        return self.title


def apprise_address(address: str) -> None:
    import apprise

    if is_undecryptable(address):
        raise ValidationError(OTHER_KEY)
    if not apprise.Apprise().add([address]):
        raise ValidationError("Apprise does not know this address. Try jsons://host/path for a webhook.")


class Channel(models.Model):
    """A webhook, chat room or mailing list that gets a copy of notifications."""

    name = models.CharField(max_length=100, unique=True)
    address = EncryptedTextField(
        max_length=1000,
        validators=[apprise_address, MaxLengthValidator(1000)],
        help_text="An Apprise address: jsons://host/path, slack://…, mailtos://… and many more. "
        "It is never shown again.",
    )
    team = models.ForeignKey(
        Team,
        models.CASCADE,
        null=True,
        blank=True,
        help_text="Receives this team's notifications. Without a team, it receives the planners'.",
    )
    last_error = models.CharField(max_length=300, blank=True, editable=False)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Delivery(models.Model):
    """A message that has yet to be sent, for a channel or an e-mail address."""

    channel = models.ForeignKey(Channel, models.CASCADE, null=True)
    email = models.EmailField(blank=True)
    title = models.CharField(max_length=300)
    body = EncryptedTextField()  # It may hold a link that sets a password.
    attachment_name = models.CharField(max_length=100, blank=True, default="")
    attachment = models.BinaryField(null=True, help_text="Only for an e-mail.")
    attempts = models.PositiveSmallIntegerField(default=0)
    due_at = models.DateTimeField(db_index=True)

    def __str__(self) -> str:
        return self.title
