"""Apprise tells why a message failed only in its log, which quotes addresses and answers."""

import logging
import re
from http import HTTPStatus

TIMED_OUT = "The service did not answer in time."
CONNECTION_FAULTS = {
    r"CERTIFICATE_VERIFY_FAILED": "The service's TLS certificate is not trusted.",
    r"SSL": "No TLS connection could be made. Check the port, and whether the service speaks TLS.",
    r"NameResolution|Name or service not known|name resolution": "The service's host name is not known.",
    r"ProxyError": "The proxy could not reach the service.",
    r"Connection refused": "The service's host refused the connection. Check the host and the port.",
    r"timed out": TIMED_OUT,
    r"\(53[045],": "The mail server does not accept the user name and password.",
}
REFUSALS = {
    str(status.value): f"The service refused the message with HTTP {status.value} ({status.phrase})."
    for status in HTTPStatus
}
CAUSES = {*CONNECTION_FAULTS.values(), *REFUSALS.values()}


def only_causes(record: logging.LogRecord) -> bool:
    """A log filter that puts one of `CAUSES` in place of a record's text, and drops all other records."""
    text, cause = record.getMessage(), None
    if record.levelno >= logging.WARNING and (status := re.search(r"error=(\d{3})\b", text)):
        cause = REFUSALS.get(status[1])
    elif re.match(r"\w+ Exception", text):
        cause = next((words for sign, words in CONNECTION_FAULTS.items() if re.search(sign, text)), None)
    record.msg, record.args, record.exc_info = cause, (), None
    return cause is not None
