"""Sends one message to a channel through Apprise, and says why that failed."""

import logging
import re

from core.apprise_log import CAUSES, TIMED_OUT
from core.encryption import is_undecryptable
from core.models import Channel
from core.models.notifications import OTHER_KEY

TEST_SECONDS = 20
UNKNOWN_CAUSE = "The service could not be reached, or refused the message."


def channel_send(channel: Channel, title: str, body: str, *, seconds: int = 0) -> str:
    """Return the error, or nothing when the message is sent. Without `seconds`, Apprise's limits apply."""
    if is_undecryptable(channel.address):
        return OTHER_KEY
    import apprise

    try:
        sender = apprise.Apprise([channel.address])
        if not len(sender):
            return "Apprise does not know this address. Enter it again."
        if not re.search(r"[?&]overflow=", channel.address, re.IGNORECASE):
            for service in sender:  # By default Apprise sends it whole, and the service refuses it.
                service.overflow_mode = apprise.OverflowMode.SPLIT
        text = apprise.NotifyFormat.TEXT
        with sender.notify(body, title, body_format=text, timeout=seconds, log_level=logging.DEBUG) as result:
            if result.timeout_count:
                return TIMED_OUT
            causes = (entry.message for entry in result.logs() if entry.message in CAUSES)
            return "" if result else next(causes, UNKNOWN_CAUSE)
    except Exception as error:  # Its text may name a secret.
        return f"Sending failed with {type(error).__name__}."


def channel_test(channel: Channel) -> str:
    """Send a message now. The result becomes the channel's last error."""
    body = f"This is a test of the channel {channel.name}."
    error = channel_send(channel, "A test from gpuplan", body, seconds=TEST_SECONDS)
    Channel.objects.filter(pk=channel.pk).update(last_error=error)
    return error
