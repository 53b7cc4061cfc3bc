"""The names of durable locations: an absolute folder, or s3://bucket/prefix. Nothing here touches one."""

import re

BUCKET = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]")
MAX_LOCATION_BYTES = 700  # An S3 key holds 1,024, and the runner adds names of its own.


def clean_location(text: str) -> str:
    """Normalize an absolute folder or an s3:// URL. A ValueError's message is for the user."""
    text = text.strip()
    if not text.isprintable():
        raise ValueError("A location cannot contain control characters.")
    if len(text.encode()) > MAX_LOCATION_BYTES:
        raise ValueError(f"A location can be at most {MAX_LOCATION_BYTES} characters long.")
    start = "s3://" if text[:5].lower() == "s3://" else "/"
    rest = text[len(start) :]
    if not text.lower().startswith(start) or "::" in rest or "://" in rest:
        raise ValueError("Give an absolute folder, such as /shared/results, or s3://bucket/prefix.")
    if sign := re.search(r"[*?\[\]{}\\]", rest):
        raise ValueError(f"A location names one folder, so it cannot contain {sign[0]}")
    parts = [part for part in rest.split("/") if part not in ("", ".")]
    if ".." in parts:
        raise ValueError("A location cannot contain “..”.")
    if start != "/" and not BUCKET.fullmatch(rest.partition("/")[0]):
        raise ValueError("A bucket's name has 3 to 63 lower-case letters, digits, dots and hyphens.")
    if not parts:
        raise ValueError("Name a folder, not the whole file system.")
    if parts[-1] != parts[-1].rstrip():
        raise ValueError("A location cannot end with a space.")
    return start + "/".join(parts)


def is_under(location: str, root: str) -> bool:
    """Compare the names only. A root is under itself, and an invalid location is under no root."""
    try:
        return f"{clean_location(location)}/".startswith(f"{clean_location(root)}/")
    except ValueError:
        return False
