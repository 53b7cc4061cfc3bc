from django import template

from billing.selectors.chargeback import month_holding

register = template.Library()
register.filter(month_holding)
