"""What Kubernetes says about its nodes, as rows of the fleet sheet."""

import re
from typing import Any

from core.imports.documents import is_json, read_json, read_yaml
from core.imports.sheets import Sheet
from core.imports.unpacking import UnpackedFile
from fleet.importers.kubernetes_nodes import kubernetes_rows

Record = dict[str, Any]


def nodes_sheet(part: UnpackedFile) -> tuple[str, Sheet] | None:
    """Return the format's name and the sheet, or None if the file is not the output of these tools."""
    if is_json(part):
        name, rows = "Kubernetes nodes", kubernetes_rows(read_json(part))
    elif re.search(r"^[- ]*(apiVersion|kind|items) *:", part.head, re.MULTILINE):
        name, rows = "Kubernetes nodes", kubernetes_rows(read_yaml(part))
    else:
        return None
    numbered = list(rows)
    blank = dict.fromkeys(("node", "gpu_type", "gpus"))
    records = [blank | record for _, record in numbered]
    numbers = [number for number, _ in numbered]
    return (name, Sheet.of_records(part.name, records, numbers)) if records else None
