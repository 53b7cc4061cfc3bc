"""The pages for files: upload, preview, templates and exports."""

from datetime import datetime
from itertools import chain

from django.contrib import messages
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.utils import timezone

from core.dates import END_FIELDS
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
        "uploads": uploads.visible_uploads(request.user).defer("report")[:30],
    }
    return render(request, "core/files.html", context)


def upload_page(request: SignedIn, pk: int) -> HttpResponse:
    upload = _visible_upload(request, pk)
    form = CorrectionForm(posted(request), upload)
    if submitted(form, lambda: uploads.upload_reread(upload, form.options())):
        return redirect(upload)
    importer, report = IMPORTERS[upload.kind], upload.report or {}
    records = sorted(report.get("records", []), key=lambda record: record["outcome"] == "unchanged")
    rows = [(row, [_shown(name, row.get(name)) for name in importer.shown]) for row in records[:MOST_SHOWN]]
    context = {
        "upload": upload,
        "report": report,
        "form": form,
        "label": importer.label,
        "headings": [name.replace("_", " ") for name in importer.shown],
        "records": rows,
        "has_changes": bool(report and report["summary"]["new"] + report["summary"]["changed"]),
    }
    return render(request, "core/upload.html", context)


@button(Role.MEMBER)
def upload_apply(request: SignedIn, pk: int) -> str:
    upload = uploads.upload_apply(_visible_upload(request, pk), by=request.user)
    if upload.state == Upload.State.REFUSED:
        messages.error(request, "Something has changed since the preview, so nothing was imported.")
    return f"{upload} is imported." if upload.state == Upload.State.APPLIED else ""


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


def _shown(name: str, value: object) -> object:
    if name in END_FIELDS and isinstance(value, str):
        return moment(datetime.fromisoformat(value))
    if isinstance(value, dict):
        first = ", ".join(f"{key} {each}" for key, each in list(value.items())[:6])
        return f"{first} …" if len(value) > 6 else first
    return "–" if value in (None, "") else value
