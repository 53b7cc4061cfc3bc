from django.urls import path

from billing import forms, tables
from billing.models import BillRule, InternalRate, MonthMail, Tolerances
from billing.reports import REPORTS
from billing.views import disputes, invoices, machines, reports
from billing.views.rules import RulePages
from core.models import Role
from core.web.pages import RecordPages, singleton_page
from fleet.models import Provider
from planner.models import Rental
from planner.runs.rentals import rental_save

rentals = RecordPages(
    "rental",
    lambda: Rental.objects.select_related("provider", "gpu_type", "team"),
    tables.RentalTable,
    forms.RentalForm,
    search=["resource_id", "provider__name", "team__name"],
    about="A rented machine, from start to release. Recording one ties it to its runs or its team.",
    write_role=Role.ADMIN,
    save=rental_save,
    prerequisite=(Provider.objects.all, "provider", "provider"),
)
rules = RulePages(
    "bill-rule",
    lambda: BillRule.objects.select_related("provider", "team"),
    tables.BillRuleTable,
    forms.BillRuleForm,
    search=["value", "team__name", "provider__name"],
    about="Rules say which lines concern gpuplan, and which team pays for those that no run accounts for. "
    "You see what a change moves before it is saved.",
    verbose_name="invoice rule",
    write_role=Role.ADMIN,
)
internal_rates = RecordPages(
    "internal-rate",
    lambda: InternalRate.objects.select_related("gpu_type"),
    tables.InternalRateTable,
    forms.InternalRateForm,
    search=["gpu_type__name"],
    about="What teams are charged for your own GPUs. Plans do not count it.",
    write_role=Role.ADMIN,
)
tolerances = singleton_page(
    Tolerances,
    forms.TolerancesForm,
    role=Role.ADMIN,
    about="How far an invoice may differ before it is flagged.",
)

month_mail = singleton_page(
    MonthMail,
    forms.MonthMailForm,
    role=Role.ADMIN,
    about="Who gets the month's page, with its workbook, when a month is closed.",
    template="billing/month_mail.html",
)

urlpatterns = [
    path("check-up/", reports.overview, name="check-up"),
    path("bills/", invoices.invoice_list, name="invoice-list"),
    path("bills/add/", invoices.enter_invoice, name="invoice-add"),
    path("bills/<id:pk>/", invoices.invoice_page, name="invoice"),
    path("bills/<id:pk>/withdraw/", invoices.withdraw, name="invoice-withdraw"),
    path("bills/<id:pk>/match/", invoices.match_again, name="invoice-match"),
    path("bills/<id:pk>/pdf/", invoices.original, name="invoice-pdf"),
    path("bills/<id:pk>/files/<id:source>/", invoices.original, name="invoice-file"),
    path("bills/<id:pk>/disputes.<slug:extension>", disputes.invoice_file, name="invoice-disputes"),
    path("bills/<id:pk>/parts/<slug:part>/", invoices.part_page, name="invoice-part"),
    path("bills/<id:pk>/machines/", machines.machine_list, name="invoice-machines"),
    path("bills/<id:pk>/decide/", machines.decide, name="invoice-decide"),
    path("bills/<id:pk>/lines/<slug:key>/", machines.subject_page, name="bill-subject"),
    path("bills/<id:pk>/lines/<slug:key>/quote/", machines.make_quote, name="bill-quote"),
    path("bills/disputes/", disputes.dispute_list, name="dispute-list"),
    path("bills/disputes.<slug:extension>", disputes.list_file, name="dispute-file"),
    path("bills/disputes/<id:pk>/", disputes.dispute_page, name="dispute"),
    *rentals.urls("bills/rentals"),
    *rules.urls("bills/rules"),
    *internal_rates.urls("bills/internal-rates"),
    path("bills/tolerances/", tolerances, name="tolerances"),
    path("runs/<id:pk>/bill/", machines.run_page, name="run-bill"),
    *(
        path(f"reports/{name}/", reports.report_page, {"name": name}, name=f"report-{name}")
        for name in REPORTS
    ),
    path("reports/chargeback/close/", reports.close_month, name="month-close"),
    path("reports/month/send/", reports.mail_month, name="month-mail-send"),
    path("reports/e-mail/", month_mail, name="month-mail"),
    path("reports/<slug:name>/<slug:table>.<slug:extension>", reports.report_file, name="report-file"),
]
