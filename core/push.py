"""What the sender and the receiver of a webhook call agree on."""

import hashlib
from typing import Any

# The official SDKs differ on the name.
TOKEN_HEADERS = ("X-A2A-Notification-Token", "A2A-Notification-Token")

DELIVERY_ID = "A2ad-Delivery-Id"
"""The same each time that one event is sent to one webhook."""

EVENT_ID = "A2ad-Event-Id"
"""The event's number in its task, as on a stream."""

JWT_TYPE = "webhook+jwt"
"""Callers choose the audience, so such a JWT must not pass for any other kind."""

JWT_SECONDS = 300


def bound_claims(
    url: str, task_id: str, delivery_id: str | None, event_id: int | None, body: bytes
) -> dict[str, Any]:
    """The claims that tie a JWT to one call."""
    return {
        "aud": url,
        "taskId": task_id,
        "jti": delivery_id,
        "eventId": event_id,
        "request_body_sha256": hashlib.sha256(body).hexdigest(),
    }
