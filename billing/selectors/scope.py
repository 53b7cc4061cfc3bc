"""Applies the invoice rules and gpuplan's own tags to an item."""

import glob
import json
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from django.db.models import Q

from billing.models import BillRule
from core.imports.formats import plain
from core.models import Team

OUR_TAG = re.compile(r"gpuplan(?:io)?(run|job|team)(?:id)?")


@dataclass(frozen=True)
class RuleResult:
    """What the rules and tags say about an item. `in_scope` is None where none of them applies."""

    in_scope: bool | None
    team_id: int | None
    run_ids: tuple[int, ...]
    job_ids: tuple[int, ...]


class Scope:
    def __init__(self, provider_id: int) -> None:
        self.rules = list(BillRule.objects.filter(Q(provider=provider_id) | Q(provider=None)))
        self.has_includes = any(rule.effect == BillRule.Effect.INCLUDE for rule in self.rules)
        self.teams = {plain(name): team.pk for team in Team.objects.all() for name in (team.name, team.slug)}
        self.apply = lru_cache(maxsize=50_000)(self._apply)

    def _apply(self, account: str, account_name: str, service: str, packed_tags: str) -> RuleResult:
        tags: dict[str, str] = json.loads(packed_tags or "{}")
        texts: dict[str, list[str]] = {
            BillRule.Field.ACCOUNT: [account, account_name],
            BillRule.Field.SERVICE: [service],
            BillRule.Field.TAG: [f"{key}={value}" for key, value in tags.items()],
        }
        hits = [
            rule
            for rule in self.rules
            if any(_fits(_normalized(rule.value), _normalized(text)) for text in texts[rule.field] if text)
        ]
        ours = {match[1]: value for key, value in tags.items() if (match := OUR_TAG.fullmatch(plain(key)))}
        run_ids, job_ids = (
            tuple(map(int, re.findall(r"\b[0-9]{1,18}\b", ours.get(name, "")))) for name in ("run", "job")
        )
        effects = {rule.effect for rule in hits}
        # A tag says more than the account in which its machine happens to be.
        hits.sort(key=lambda rule: rule.field != BillRule.Field.TAG)
        team_by_rule = next((rule.team_id for rule in hits if rule.team_id), None)
        team_id = self.teams.get(plain(ours.get("team", ""))) or team_by_rule
        if BillRule.Effect.EXCLUDE in effects:
            in_scope: bool | None = False
        elif BillRule.Effect.INCLUDE in effects or run_ids or job_ids:
            in_scope = True
        else:
            in_scope = False if self.has_includes else None
        return RuleResult(in_scope, team_id, run_ids, job_ids)


def _normalized(text: str) -> str:
    return "=".join(half.strip() for half in text.lower().split("=", 1))


def _fits(pattern: str, text: str) -> bool:
    """Match a pattern in which only `*` is special. A number's leading zeros do not count."""
    if "*" not in pattern:
        return text == pattern or (text.isdecimal() and text.lstrip("0") == pattern.lstrip("0"))
    return fnmatchcase(text, "*".join(map(glob.escape, pattern.split("*"))))
