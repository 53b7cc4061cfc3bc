"""Sends one message to a channel through Apprise, and says why that failed."""

import logging
import re
from collections.abc import Iterable
from http import HTTPStatus

from core.encryption import is_undecryptable
from core.models import Channel
from core.models.notifications import OTHER_KEY

TEST_SECONDS = 20
# Apprise's log quotes addresses and answers, so a cause is only ever told in our own words.
CONNECTION_FAULTS = {
    r"CERTIFICATE_VERIFY_FAILED": "The service's TLS certificate is not trusted.",
    r"SSL": "No TLS connection could be made. Check the port, and whether the service speaks TLS.",
    r"NameResolution|Name or service not known|name resolution": "The service's host name is not known.",
    r"ProxyError": "The proxy could not reach the service.",
    r"Connection refused": "The service's host refused the connection. Check the host and the port.",
    r"timed out": "The service did not answer in time.",
    r"\(53[045],": "The mail server does not accept the user name and password.",
}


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
                return CONNECTION_FAULTS["timed out"]
            return "" if result else _cause((entry.level, entry.message) for entry in result.logs())
    except Exception as error:  # Its text may name a secret.
        return f"Sending failed with {type(error).__name__}."


def channel_test(channel: Channel) -> str:
    """Send a message now. The result becomes the channel's last error."""
    body = f"This is a test of the channel {channel.name}."
    error = channel_send(channel, "A test from gpuplan", body, seconds=TEST_SECONDS)
    Channel.objects.filter(pk=channel.pk).update(last_error=error)
    return error


def _cause(entries: Iterable[tuple[str, str]]) -> str:
    statuses = {str(status.value): status.phrase for status in HTTPStatus}
    for level, message in entries:
        found = re.search(r"error=(\d{3})\b", message) if level != "DEBUG" else None
        if found and found[1] in statuses:
            return f"The service refused the message with HTTP {found[1]} ({statuses[found[1]]})."
        if re.match(r"\w+ Exception", message):
            for sign, cause in CONNECTION_FAULTS.items():
                if re.search(sign, message):
                    return cause
    return "The service could not be reached, or refused the message."
