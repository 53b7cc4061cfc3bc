"""The choices that the models and the matching code share."""

from django.db.models import TextChoices

ON_DEMAND, SPOT, COMMITTED = "on_demand", "spot", "commitment"


class Basis(TextChoices):
    BILLED = "billed", "Billed cost"
    AMORTIZED = "amortized", "Amortized cost"


class LineKind(TextChoices):
    GPU = "gpu", "GPU time"
    STORAGE = "storage", "Storage"
    TRANSFER = "transfer", "Data transfer"
    COMMITMENT = "commitment", "Commitment fees"
    TAX = "tax", "Tax"
    CREDIT = "credit", "Credits and corrections"
    OTHER = "other", "Other charges"


class Part(TextChoices):
    """The steps from the planned estimate to the invoice, in order."""

    HOURS = "hours", "More or fewer hours"
    IDLE = "idle", "Rented but idle"
    RATE = "rate", "A different rate"
    STORAGE = "storage", "Storage"
    TRANSFER = "transfer", "Transfer"
    COMMITMENTS = "commitments", "Commitments"
    CURRENCY = "currency", "Currency"
    TAX_AND_CREDITS = "tax_and_credits", "Tax and credits"
    NEVER_RUN = "never_run", "Billed but never run"
    UNBILLED = "unbilled", "Run but not yet billed"
    OTHER = "other", "Other charges"
    OUTSIDE = "outside", "Outside gpuplan"


class Flag(TextChoices):
    RATE = "rate", "Rate above the quote"
    SPOT = "spot", "Spot billed as on demand"
    UNIT = "unit", "Wrong unit"
    AFTER_RELEASE = "after_release", "Charged after release"
    STOPPED_STORAGE = "stopped_storage", "Storage on a stopped pod"
    DUPLICATE = "duplicate", "Likely duplicate"


class MatchRule(TextChoices):
    ADMIN = "admin", "Assigned by an admin"
    RESOURCE = "resource", "Resource id"
    TAG = "tag", "gpuplan's tag"
    TIME = "time", "GPU type, location and time"


class Status(TextChoices):
    FINE = "fine", "OK"
    REVIEW = "review", "To review"
    ACCEPTED = "accepted", "Accepted"
    DISPUTED = "disputed", "Disputed"


class DisputeState(TextChoices):
    OPEN = "open", "Open"
    SENT = "sent", "Sent"
    CREDITED = "credited", "Credited"
    REFUSED = "refused", "Refused"
    WITHDRAWN = "withdrawn", "Withdrawn"


class Remainder(TextChoices):
    """Why an amount is charged to no team."""

    REVIEW = "review", "In review"
    DISPUTED = "disputed", "Disputed"
    CREDITED = "credited", "Disputed and credited"
    NO_TEAM = "no_team", "Without a team"
    COMMITMENTS = "commitments", "Commitment fees"
    UNUSED = "unused", "Unused commitment"
    PREPAID = "prepaid", "Fees paid in advance, less their amortization"
    TAX_AND_CREDITS = "tax_and_credits", "Tax and credits"
    SHARED = "shared", "Shared costs that fall on no team"
    OUTSIDE = "outside", "Outside gpuplan"


PART_BY_KIND: dict[str, Part] = {
    LineKind.STORAGE: Part.STORAGE,
    LineKind.TRANSFER: Part.TRANSFER,
    LineKind.COMMITMENT: Part.COMMITMENTS,
    LineKind.TAX: Part.TAX_AND_CREDITS,
    LineKind.CREDIT: Part.TAX_AND_CREDITS,
    LineKind.OTHER: Part.OTHER,
}
