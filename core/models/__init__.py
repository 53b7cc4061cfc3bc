from core.models.accounts import ApiToken, Role, Team, User
from core.models.idempotency import IdempotencyRecord
from core.models.installation import ChangeRecord, Installation, Singleton
from core.models.notifications import Channel, Delivery, Notification
from core.models.uploads import SavedMapping, Upload

__all__ = [
    "ApiToken",
    "ChangeRecord",
    "Channel",
    "Delivery",
    "IdempotencyRecord",
    "Installation",
    "Notification",
    "Role",
    "SavedMapping",
    "Singleton",
    "Team",
    "Upload",
    "User",
]
