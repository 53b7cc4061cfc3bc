"""Each report is computed once, and then shown as a page, a CSV, a workbook or JSON."""

from billing.reports.base import ReportForm
from billing.reports.chargeback import ChargebackReport
from billing.reports.deferral import DeferralReport
from billing.reports.forecast import ForecastReport
from billing.reports.month.report import MonthReport
from billing.reports.spend import SpendReport

REPORTS: dict[str, type[ReportForm]] = {
    "month": MonthReport,
    "spend": SpendReport,
    "chargeback": ChargebackReport,
    "deferral": DeferralReport,
    "forecast": ForecastReport,
}
