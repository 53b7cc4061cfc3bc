"""Each report is worked out once, and then shown as a page, a CSV, a workbook or JSON."""

from billing.reports.chargeback import CHARGEBACK
from billing.reports.deferral import DEFERRAL
from billing.reports.forecast import FORECAST
from billing.reports.spend import SPEND

REPORTS = {report.name: report for report in (SPEND, CHARGEBACK, DEFERRAL, FORECAST)}
