"""The pages for files: upload, preview, templates and exports."""

import hashlib
import json
from datetime import datetime
from itertools import chain
from typing import Any

from django.contrib import messages
from django.db.models import F
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone
from django.views.decorators.http import require_POST

from core.dates import END_FIELDS
from core.errors import Conflict
from core.exports import RESPONSES
from core.forms import CorrectionForm, ImportForm, OptionsForm
from core.imports.importers import IMPORTERS
from core.models import Role, Upload
from core.services import uploads
from core.templatetags.ui import moment
from core.web.access import SignedIn, button, needs, require
from core.web.pages import posted, submitted

MOST_SHOWN = 200


@needs(Role.MEMBER)
def files(request: SignedIn) -> HttpResponse:
    importers = [importer for importer in IMPORTERS.values() if request.user.has_role(importer.role)]
    initial = {"kind": request.GET.get("kind", importers[0].kind)}
    form = ImportForm(posted(request), request.FILES or None, initial=initial)
    form.fields["kind"].choices = [(importer.kind, importer.label) for importer in importers]  # type: ignore[attr-defined]
    made: list[Upload] = []

    def upload() -> None:
        kind, file = form.cleaned_data["kind"], form.cleaned_data["file"]
        made.append(uploads.upload_create(kind, file, form.options(), by=request.user, now=timezone.now()))

    if submitted(form, upload):
        return redirect(made[0])
    recent = uploads.visible_uploads(request.user).defer("report")
    recent = recent.annotate(changes_nothing=F("report__changes_nothing"))  # type: ignore[no-redef]
    context = {
        "form": form,
        "importers": [
            {"kind": each.kind, "label": each.label, "about": each.about, "columns": each.formats[0].columns}
            for each in importers
        ],
        "options": [
            (form[name], kinds)
            for name in OptionsForm.base_fields
            if (kinds := [each.kind for each in importers if name in each.asks_for])
        ],
        "uploads": recent[:30],
    }
    return render(request, "core/files.html", context)


def upload_page(request: SignedIn, pk: int) -> HttpResponse:
    upload = _visible_upload(request, pk)
    form = CorrectionForm(posted(request), upload)
    if submitted(form, lambda: uploads.upload_reread(upload, form.options())):
        return redirect(upload)
    return _preview(request, upload, form)


def _preview(request: SignedIn, upload: Upload, form: CorrectionForm) -> HttpResponse:
    importer, report = IMPORTERS[upload.kind], upload.report or {}
    records = sorted(report.get("records", []), key=lambda record: record["outcome"] == "unchanged")
    rows = [(row, [_shown(name, row.get(name)) for name in importer.shown]) for row in records[:MOST_SHOWN]]
    differences = report.get("differences")
    context = {
        "upload": upload,
        "report": report,
        "form": form,
        "label": importer.label,
        "headings": [name.replace("_", " ") for name in importer.shown],
        "records": rows if differences is None else [],
        "differences": [_difference(each) for each in (differences or [])[:MOST_SHOWN]],
        "shown_report": _digest(upload),
        "has_changes": bool(
            report and (report["summary"]["new"] + report["summary"]["changed"] or report.get("replaces"))
        ),
    }
    return render(request, "core/upload.html", context)


@require_POST
@needs(Role.MEMBER)
def upload_apply(request: SignedIn, pk: int) -> HttpResponse:
    """Import with what is on the screen. A request without the preview's form takes the stored options."""
    upload, options = _visible_upload(request, pk), None
    try:
        if "shown_report" in request.POST and upload.state in uploads.WAITING:
            form = CorrectionForm(request.POST, upload)
            if not form.is_valid():
                return _preview(request, upload, form)
            if request.POST["shown_report"] != _digest(upload):
                messages.error(request, "The preview has changed meanwhile, so nothing was imported.")
                return redirect(uploads.upload_reread(upload, form.options()))
            if form.has_changed() or upload.state == Upload.State.REFUSED:
                options = form.options()
        upload = uploads.upload_apply(upload, by=request.user, options=options)
    except Conflict as conflict:
        messages.error(request, str(conflict))
        return redirect(upload)
    if upload.state == Upload.State.APPLIED and upload.changes_nothing:
        messages.info(request, f"{upload} is on record already, so nothing changed.")
    elif upload.state == Upload.State.APPLIED:
        messages.success(request, f"{upload} is imported.")
    elif not upload.is_at_work:
        messages.error(request, "Nothing was imported. This is the new preview.")
    return redirect(upload)


@button(Role.MEMBER)
def upload_discard(request: SignedIn, pk: int) -> str:
    uploads.upload_discard(upload := _visible_upload(request, pk))
    return f"{upload} is discarded."


def download(request: SignedIn, kind: str, what: str, extension: str) -> HttpResponse:
    if kind not in IMPORTERS or what not in ("template", "export") or extension not in RESPONSES:
        raise Http404
    importer = IMPORTERS[kind]
    require(request.user, importer.role)
    rows = list(importer.examples if what == "template" else importer.export(request.user))
    keys = [column.key for column in importer.formats[0].columns]
    header = list(dict.fromkeys(chain(keys, *rows)))
    cells = ([row.get(key) for key in header] for row in rows)
    return RESPONSES[extension](f"{kind}-{what}.{extension}", header, cells)


def _visible_upload(request: SignedIn, pk: int) -> Upload:
    return get_object_or_404(uploads.visible_uploads(request.user), pk=pk)


def _digest(upload: Upload) -> str:
    return hashlib.sha256(json.dumps([upload.options, upload.report], sort_keys=True).encode()).hexdigest()


def _difference(line: dict[str, Any]) -> dict[str, Any]:
    def shown(name: str, value: Any) -> object:
        return moment(datetime.fromisoformat(value)) if name in ("start", "end") else _shown(name, value)

    changes = [
        (name, *(shown(name, each) for each in pair)) for name, pair in sorted(line["changes"].items())
    ]
    return line | {"start": shown("start", line["start"]), "changes": changes}


def _shown(name: str, value: object) -> object:
    if name in END_FIELDS and isinstance(value, str):
        return moment(datetime.fromisoformat(value))
    if isinstance(value, dict):
        first = ", ".join(f"{key} {each}" for key, each in list(value.items())[:6])
        return f"{first} …" if len(value) > 6 else first
    return "–" if value in (None, "") else value
