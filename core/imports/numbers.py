"""Numbers and amounts as people write them: `€1.234,50`, `3,00 EUR/h`, `1.81E-8`, `(12.00)`."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

from core.imports.errors import Ambiguous, BadValue

SYMBOLS = {
    "us$": "USD",
    "ca$": "CAD",
    "c$": "CAD",
    "a$": "AUD",
    "€": "EUR",
    "£": "GBP",
    "₹": "INR",
    "$": "$",
    "¥": "¥",
}
# What a symbol may stand for. Alone, `$` is taken as the first.
SHARED_SYMBOLS = {"$": ("USD", "CAD", "AUD", "NZD", "SGD", "HKD", "MXN"), "¥": ("JPY", "CNY")}
CURRENCY_NAMES = {"euro": "EUR", "euros": "EUR", "dollar": "$", "dollars": "$"}
_CODES = """AED AUD BGN BRL CAD CHF CNY CZK DKK EUR GBP HKD HUF IDR ILS INR ISK JPY KRW MXN MYR NOK NZD PHP
PLN RON SAR SEK SGD THB TRY TWD USD ZAR"""
CODES = frozenset(_CODES.split())
UNITS = {
    "second": ("s", "sec", "secs", "second", "seconds", "sek", "sekunde"),
    "minute": ("min", "mins", "minute", "minutes", "minuten"),
    "hour": ("h", "hr", "hrs", "hour", "hours", "hourly", "std", "stunde", "stunden", "heure"),
    "day": ("d", "day", "days", "tag", "tage"),
    "month": ("mo", "mon", "month", "months", "monthly", "monat", "mois"),
    "week": ("wk", "week", "weeks", "weekly", "woche", "wochen"),
    "year": ("yr", "year", "years", "yearly", "annual", "annum", "jahr"),
    "mb": ("mb", "mib"),
    "percent": ("%", "percent"),
    "gb": ("gb", "gib"),
    "tb": ("tb", "tib"),
}
PER = {"gpu": ("gpu", "gpus"), "instance": ("instance", "node", "vm", "machine", "server", "instanz")}
WORDS = {word: ("unit", unit) for unit, words in UNITS.items() for word in words}
WORDS |= {word: ("per", per) for per, words in PER.items() for word in words}
WORDS |= {word: ("currency", code) for word, code in (SYMBOLS | CURRENCY_NAMES).items()}
WORDS |= {code.lower(): ("currency", code) for code in CODES}
FILLERS = {"per", "pro", "a", "an", "in", "je", "par", "x", "×"}
SPACES = r"[ '’\u00a0\u202f\u2009]"
NUMBER = re.compile(
    rf"(?P<digits>[.,]?[0-9](?:[0-9.,]|{SPACES}(?=[0-9]{{3}}(?![0-9])))*)(?P<exponent>[eE][-+]?[0-9]{{1,2}}(?![0-9]))?"
)
TOKEN = re.compile(r"[a-z]{0,2}\$|[^\W\d_]+|[^\s/()\[\]_.,:-]")


@dataclass(frozen=True)
class Measure:
    """What the words around a number say."""

    currency: str = ""
    unit: str = ""
    per: str = ""


@dataclass(frozen=True)
class Amount:
    value: Decimal
    measure: Measure = Measure()


@lru_cache(maxsize=1000)
def parse_measure(words: str, *, strict: bool = True) -> Measure:
    """Read currency, unit and basis from words. Unless `strict`, as for a header, others are ignored."""
    found: dict[str, str] = {}
    words = re.sub("(?<=[a-z]{2})(?=[A-Z])", " ", words).lower()  # `pricePerHour`
    for token in TOKEN.findall(re.sub("gpuh(?=[or]|$)", "gpu h", words)):
        if token in ("cent", "cents", "ct", "¢", "pence", "thousands", "keur", "teur", "kusd"):
            raise BadValue(f"it is in {token}; give it in whole units of the currency")
        aspect, meaning = WORDS.get(token, ("", ""))
        if aspect == "currency" and found.get(aspect):
            found[aspect] = same_currency(found[aspect], meaning)
        elif aspect == "unit" and found.get(aspect) == "gb":
            found[aspect] = meaning  # per GB and month
        elif strict and (found.get(aspect, meaning) != meaning or not (aspect or token in FILLERS)):
            raise BadValue(f"“{token}” is not understood")
        elif aspect:
            found.setdefault(aspect, meaning)
    return Measure(**found)


def same_currency(first: str, second: str) -> str:
    """The more exact of two statements. Raises BadValue if they contradict each other."""
    if not first or first == second or second in SHARED_SYMBOLS.get(first, ()):
        return second
    if not second or first in SHARED_SYMBOLS.get(second, ()):
        return first
    raise BadValue(f"it is given both in {first} and in {second}")


@lru_cache(maxsize=50_000)
def parse_amount(text: str, decimal_mark: str = "") -> Amount:
    """Read a number with its measure. `decimal_mark` decides `1,234`, which is Ambiguous without it."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").strip().lstrip("'")
    is_bracketed = text.startswith("(") and text.endswith(")")
    match = NUMBER.search(text := text[1:-1] if is_bracketed else text)
    if not match:
        raise BadValue("it is not a number")
    before, after = text[: match.start()], text[match.end() :]
    digits = re.sub(SPACES, "", match["digits"])
    if digits[-1] in ".,":  # `3,-` is three, and `3.` too.
        digits, after = digits[:-1], after.lstrip("-–")
    is_negative = is_bracketed or "-" in before or "–" in before or after.strip() == "-"
    measure = parse_measure(f"{before.replace('+', '').replace('–', '')} {after}")
    plain = digits.replace(",", ".") if match["exponent"] else _without_grouping(digits, decimal_mark)
    if plain.count(".") > 1 or len(plain) > 60:
        raise BadValue("it is not a number")
    return Amount(Decimal(f"{'-' * is_negative}{plain}{match['exponent'] or ''}"), measure)


def decimal_mark_in(text: str) -> str:
    """The decimal mark that this value proves, if it proves one."""
    match = NUMBER.search(text)
    try:
        return _decimal_mark(re.sub(SPACES, "", match["digits"]).rstrip(".,")) if match else ""
    except BadValue:
        return ""


def _decimal_mark(digits: str) -> str:
    marks = [character for character in digits if character in ".,"]
    if len(marks) > 1 and len(set(marks)) == 1:
        return "," if marks[0] == "." else "."
    if len(marks) == 1 and re.fullmatch(r"[1-9][0-9]{0,2}[.,][0-9]{3}", digits):
        whole, fraction = digits.split(marks[0])
        raise Ambiguous(f"it could be {whole}{fraction} or about {whole}", "decimal_mark")
    return marks[-1] if marks else ""


def _without_grouping(digits: str, decimal_mark: str) -> str:
    try:
        decimal_mark = _decimal_mark(digits) or "."
    except Ambiguous:
        if not decimal_mark:
            raise
    whole, mark, fraction = digits.partition(decimal_mark)
    grouped = re.fullmatch(r"[0-9]*|[1-9][0-9]{0,2}(?:[.,][0-9]{2,3})*[.,][0-9]{3}", whole)
    if not grouped or (mark and not fraction.isdecimal()):
        raise BadValue("its separators are not where a number has them")
    return re.sub("[.,]", "", whole) + (f".{fraction}" if mark else "")
