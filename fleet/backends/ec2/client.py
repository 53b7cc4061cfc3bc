"""Calls to AWS, and what its errors mean. boto3 is optional, so it is imported late."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fleet.backends.errors import BackendError, NeedsAdmin, NoCapacity, Rejected, Unreachable

# No call starts after the budget, so with its time-outs the last one ends within 30 s.
BUDGET_SECONDS = 15.0
CONNECT_SECONDS = 3
READ_SECONDS = 10
SHORTAGE = re.compile(
    r"Insufficient\w*Capacity\w*|UnfulfillableCapacity|ReservationCapacityExceeded"
    r"|InsufficientFreeAddressesInSubnet|SpotMaxPriceTooLow"
)
TRANSIENT = re.compile(
    r"Request(Limit|ResourceCount)Exceeded|\w*Throttl\w*|RequestTimeout\w*|IncorrectInstanceState"
    r"|ConcurrentTagAccess|Internal(Error|Failure)|(Service)?Unavailable"
)
QUOTA = re.compile(r"\w*(Limit|Count)Exceeded")
# A job decides only the user data and the size of the disk. All else in a request, and so any other
# refusal, comes from the account, the launch template, the quote or the team's mapping.
JOBS_FAULT = re.compile(
    r"InvalidUserData|Invalid(Parameter|BlockDevice|Volume)\S* .*"
    r"(user ?data|volume.*(too large|exceeds|maximum|(larger|greater) than))",
    re.IGNORECASE,
)


class AlreadyLaunched(Unreachable):
    """The token has been used, with other parameters."""


class Aws:
    """Holds a client for each service and region."""

    def __init__(self, profile: str) -> None:
        self.profile = profile
        self._session: Any = None
        self._clients: dict[tuple[str, str], Any] = {}

    def client(self, service: str, region: str) -> Any:
        import boto3
        from botocore.config import Config

        if (service, region) not in self._clients:
            self._session = self._session or boto3.Session(profile_name=self.profile or None)
            # One attempt: a refusal after a hidden retry would not prove that nothing was started.
            config = Config(
                connect_timeout=CONNECT_SECONDS, read_timeout=READ_SECONDS, retries={"total_max_attempts": 1}
            )
            self._clients[service, region] = self._session.client(service, region_name=region, config=config)
        return self._clients[service, region]

    @contextmanager
    def operation(self) -> Iterator["Calls"]:
        try:
            yield Calls(self)
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise Unreachable(f"AWS's answer cannot be understood ({type(error).__name__}).") from error


class Calls:
    """The calls of one operation, which share a budget of time."""

    def __init__(self, aws: Aws) -> None:
        self._aws, self.profile = aws, aws.profile
        self._last_start = time.monotonic() + BUDGET_SECONDS

    def call(self, region: str, action: str, *, service: str = "ec2", **parameters: Any) -> dict[str, Any]:
        """Return the answer, which is empty for a dry run that would have succeeded."""
        try:
            import boto3  # noqa: F401 - `Aws.client` needs it
            from botocore import exceptions, parsers
        except ImportError:
            raise NeedsAdmin("EC2 needs boto3: pip install 'gpuplan[aws]'.") from None
        if time.monotonic() > self._last_start:
            raise Unreachable("AWS answers too slowly.")
        try:
            return dict(getattr(self._aws.client(service, region), action)(**parameters))
        except exceptions.ClientError as error:
            if error.response.get("Error", {}).get("Code") == "DryRunOperation":
                return {}
            raise _error(error.response, action, region) from None
        except exceptions.ParamValidationError as error:
            raise NeedsAdmin(f"The set-up gives a request that AWS would not take: {error}") from None
        except (exceptions.BotoCoreError, parsers.ResponseParserError, OSError) as error:
            # Only the kind of error: its text can quote a credential helper's output.
            kind = type(error).__name__
            if re.search(r"Credential|Profile|Config|SSO|Token|Region", kind):
                raise NeedsAdmin(f"AWS credentials or the profile cannot be used ({kind}).") from None
            raise Unreachable(f"AWS does not answer in {region} ({kind}).") from None

    def listed(self, region: str, action: str, field: str, **parameters: Any) -> list[Any]:
        """Return the rows of all pages. The last page's token is missing or empty."""
        rows = []
        while True:
            page = self.call(region, action, **parameters)
            rows += page[field]
            if not page.get("NextToken"):
                return rows
            parameters["NextToken"] = page["NextToken"]


def _error(response: dict[str, Any], action: str, region: str) -> BackendError:
    code, message = (str(response.get("Error", {}).get(key) or "") for key in ("Code", "Message"))
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode") or 500
    detail = f"in {region} ({code}: {message.partition(' Encoded authorization')[0][:400]})"
    code = code.removeprefix("Client.").removeprefix("Server.")
    if code == "IdempotentParameterMismatch":
        return AlreadyLaunched(f"EC2 has launched this run already, and does not list it yet {detail}.")
    # First, because a shortage comes as an HTTP 500.
    # Unsupported is about the instance type in a zone, or else about the template.
    if SHORTAGE.fullmatch(code) or (code == "Unsupported" and (not message or "zone" in message.lower())):
        return NoCapacity(f"EC2 has no such instance to give {detail}.")
    if TRANSIENT.fullmatch(code) or status in (408, 429) or not 400 <= status < 500:
        return Unreachable(f"AWS cannot answer now {detail}.")
    if QUOTA.fullmatch(code):
        return NeedsAdmin(f"A quota of the AWS account is used up {detail}.")
    if action == "run_instances" and JOBS_FAULT.match(f"{code} {message}"):
        return Rejected(f"EC2 rejects the request {detail}.")
    return NeedsAdmin(f"AWS refuses {action.title().replace('_', '')} {detail}.")
