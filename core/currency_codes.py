"""The ISO 4217 codes of currencies, without those for funds, metals and testing."""

from django.core.exceptions import ValidationError

from core.models import Installation

_CODES = """
AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP BYN BZD CAD
CDF CHF CLP CNY COP CRC CUC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GNF
GTQ GYD HKD HNL HRK HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW KRW KWD KYD KZT LAK
LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MYR MZN NAD NGN NIO NOK NPR NZD OMR
PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD SCR SDG SEK SGD SHP SLE SLL SOS SRD SSP STN SVC
SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD UYU UZS VED VES VND VUV WST XAF XCD XCG XOF XPF
YER ZAR ZMW ZWG ZWL
"""
CODES = frozenset(_CODES.split())
# The European Central Bank's history of rates has columns for these.
WITHDRAWN_CODES = frozenset({"CYP", "EEK", "LTL", "LVL", "MTL", "ROL", "SIT", "SKK", "TRL"})


def is_currency(code: str) -> bool:
    """Whether it is an ISO code or the installation's own, since earlier releases took any three letters."""
    return code in CODES or Installation.objects.filter(currency=code).exists()


def validate_currency(code: str) -> None:
    if not (code.isprintable() and is_currency(code)):
        raise ValidationError(f"{code} is not an ISO 4217 currency code, such as EUR or USD.", code="invalid")
