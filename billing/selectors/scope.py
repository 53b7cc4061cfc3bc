"""Applies the invoice rules and gpuplan's own tags to an item."""

import glob
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from billing.models import BillRule
from billing.states import LineKind
from core.imports.formats import plain
from core.models import Team

OUR_TAG = re.compile(r"gpuplan(?:io)?(run|job|team)(?:id)?")
Effect = BillRule.Effect
CHARGING = (Effect.TEAM, Effect.SHARE)
# A rule that charges lines overrules an exclusion only if it names them in more detail.
DETAIL: dict[str, int] = {
    BillRule.Field.ACCOUNT: 0,
    BillRule.Field.KIND: 1,
    BillRule.Field.SERVICE: 2,
    BillRule.Field.TAG: 3,
}


@dataclass(frozen=True)
class RuleResult:
    """What the rules and tags say about an item. `in_scope` is None where none of them applies."""

    in_scope: bool | None
    team_id: int | None
    run_ids: tuple[int, ...]
    job_ids: tuple[int, ...]
    is_shared: bool


class Scope:
    def __init__(self, provider_id: int, rules: Sequence[BillRule] | None = None) -> None:
        """`rules` take the place of the stored ones, for a preview."""
        known = BillRule.objects.all() if rules is None else rules
        self.rules = [rule for rule in known if rule.provider_id in (None, provider_id)]
        self.excludes_unnamed = any(rule.effect == Effect.ONLY for rule in self.rules)
        self.teams = {plain(name): team.pk for team in Team.objects.all() for name in (team.name, team.slug)}
        self.apply = lru_cache(maxsize=50_000)(self._apply)

    def _apply(
        self, account: str, account_name: str, service: str, packed_tags: str, kind: str
    ) -> RuleResult:
        tags: dict[str, str] = json.loads(packed_tags or "{}")
        texts: dict[str, list[str]] = {
            BillRule.Field.ACCOUNT: [account, account_name],
            BillRule.Field.SERVICE: [service],
            BillRule.Field.KIND: [kind, LineKind(kind).label],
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
        # A tag says more than the account in which its machine happens to be.
        hits.sort(key=lambda rule: (rule.field != BillRule.Field.TAG, rule.effect == Effect.TEAM_IN_SCOPE))
        exclusion = max((DETAIL[rule.field] for rule in hits if rule.effect == Effect.EXCLUDE), default=-1)
        charging = [rule for rule in hits if rule.effect in CHARGING and DETAIL[rule.field] > exclusion]
        payers = charging if exclusion >= 0 and charging else hits
        team_by_rule = next((rule.team_id for rule in payers if rule.team_id), None)
        team_id = self.teams.get(plain(ours.get("team", ""))) or team_by_rule
        is_included = any(rule.effect in (Effect.INCLUDE, Effect.ONLY) for rule in hits)
        if exclusion >= 0:
            in_scope: bool | None = bool(charging)
        elif charging or is_included or run_ids or job_ids:
            in_scope = True
        else:
            in_scope = False if self.excludes_unnamed else None
        sharing, naming = (
            max((DETAIL[rule.field] for rule in charging if rule.effect == effect), default=-1)
            for effect in (Effect.SHARE, Effect.TEAM)
        )
        return RuleResult(in_scope, team_id, run_ids, job_ids, is_shared=sharing > naming)


def _normalized(text: str) -> str:
    return "=".join(half.strip() for half in text.lower().split("=", 1))


def _fits(pattern: str, text: str) -> bool:
    """Match a pattern in which only `*` is special. A number's leading zeros do not count."""
    if "*" not in pattern:
        return text == pattern or (text.isdecimal() and text.lstrip("0") == pattern.lstrip("0"))
    return fnmatchcase(text, "*".join(map(glob.escape, pattern.split("*"))))
