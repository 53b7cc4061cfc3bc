"""Checks that a team's or a member's Unix user is kept apart from gpuplan and from the other teams.

No check depends on what another team can change, so no team can stop another's launches.
"""

import grp
import os
import shlex
import stat
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fleet.backends.errors import NeedsAdmin, Rejected, Unreachable
from fleet.backends.interface import USERS_FOLDER, BackendConfig
from fleet.backends.runner.runner import background
from fleet.backends.slurm import commands

T = TypeVar("T")

SECONDS = 5
TAG = "gpuplan:"  # A login shell may print lines of its own.
# Its arguments: the expected user, gpuplan's data folder, and the other teams' users.
PROBE = f"""
say() {{ echo {TAG} "$@"; }}
user=$1 data=$2; shift 2
say user "$(id -un)" "$(id -u)" "$(id -g)"
[ "$(id -un)" = "$user" ] || exit 0
say groups $(id -G)
if [ -r "$data" ] || [ -x "$data" ]; then say data; fi
for other; do ids=$(id -u "$other" && id -G "$other") && say other "$other" $ids; done 2>/dev/null
private=$(getent passwd "$user" | cut -d: -f6)/.gpuplan
if [ -e "$private" ]; then chmod 700 "$private" || say open "$private"; fi
for folder in "$private"/secrets/*/; do [ ! -d "$folder" ] || say secrets "$(basename "$folder")"; done
"""
# The owner and the group may do all, new files inherit the group, and others may do nothing.
TEAM_FOLDER_MODE = stat.S_ISGID | stat.S_IRWXU | stat.S_IRWXG


def own_user() -> str:
    """Return the Unix user under which gpuplan's own commands reach Slurm."""
    words = commands.run("id", "-un", seconds=SECONDS).split()
    if not words:
        raise Unreachable("id did not say as whom gpuplan's commands run.")
    return words[-1]


def check_team(team: str, user: str, own: str, config: BackendConfig) -> None:
    """Close the user's ~/.gpuplan to others, and raise NeedsAdmin for any other gap in isolation."""
    report = _checked_probe(user, own, config)
    _, uid, gid = report["user"][0]
    if foreign := sorted({" ".join(words) for words in report["secrets"]} - {team}):
        raise NeedsAdmin(f"~{user}/.gpuplan/secrets holds the secrets of {foreign[0]}, not only of {team}.")
    members: dict[int, str] = {}
    for other, other_uid, *groups in report["other"]:
        if other_uid == uid or gid in groups:
            raise NeedsAdmin(
                f"{other} has the user id or the primary group of {user}, and could read its files."
            )
        members |= dict.fromkeys(map(int, groups), other)
    if config.folder:
        _check_folder(Path(config.folder, team), user, int(uid), members)


def check_member(user: str, team_user: str, own: str, config: BackendConfig) -> None:
    """As `check_team`, for a member's own user. People may share a primary group, and be in several teams."""
    report = _checked_probe(user, own, config)
    uid, own_groups = report["user"][0][1], report["groups"][0]
    members: dict[int, str] = {}
    for other, other_uid, primary, *groups in report["other"]:
        if other_uid == uid or (other != team_user and primary in own_groups):
            raise NeedsAdmin(
                f"{user} has the user id or the primary group of {other}, and could read its files."
            )
        members |= dict.fromkeys(map(int, [primary, *groups]), other)
    if config.folder:
        members |= dict.fromkeys(map(int, own_groups), user)
        for team in config.identities:
            status = _status_of(Path(config.folder, team))
            if status and str(status.st_gid) in own_groups:
                raise NeedsAdmin(f"{user} is in the group of the folder of {team}, and could read its files.")
        _check_folder(Path(config.folder, USERS_FOLDER, user), user, int(uid), members)


def check_output(location: str) -> None:
    """Check that gpuplan can read the output, since a job is complete only once its marker is read."""
    if not location.startswith("/"):
        return

    def is_readable() -> bool:
        path = Path(location)
        folder = next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110
        status = folder.stat()
        is_inherited = bool(status.st_mode & stat.S_ISGID) and status.st_gid in _own_groups()
        return is_inherited and os.access(folder, os.X_OK)

    if not _with_timeout(location, is_readable):
        raise Rejected(
            f"gpuplan could not read the output in {location}. "
            f"Its folder needs the group {_own_group_name()} and the setgid bit."
        )


def _checked_probe(user: str, own: str, config: BackendConfig) -> defaultdict[str, list[list[str]]]:
    """Check what holds for every user that jobs run as."""
    report = _probe(user, config)
    name, uid, _ = report["user"][0]
    if name != user:
        raise NeedsAdmin(f"Commands for {user} run as {name}. Check {commands.AS_USER}.")
    if uid == "0" or user == own:
        raise NeedsAdmin(f"{user} is root or gpuplan's own user, and cannot run jobs.")
    if report["data"]:
        raise NeedsAdmin(f"{user} can enter gpuplan's data folder, {config.data_folder}. Close it to others.")
    if report["open"]:
        raise NeedsAdmin(f"~{user}/.gpuplan cannot be closed to others. It must belong to {user}.")
    return report


def _probe(user: str, config: BackendConfig) -> defaultdict[str, list[list[str]]]:
    """Run PROBE as the user, and group its output lines by their first word."""
    others = [each for each in config.all_identities if each != user]
    output = commands.run(
        "sh", "-s", "--", user, config.data_folder, *others, stdin=PROBE, seconds=SECONDS, user=user
    )
    report = defaultdict(list)
    for words in map(str.split, output.splitlines()):
        if len(words) > 1 and words[0] == TAG:
            report[words[1]].append(words[2:])
    if not report["user"] or len(report["user"][0]) != 3:
        raise NeedsAdmin(f"No command could be run as {user}. Check {commands.AS_USER}.")
    return report


def _check_folder(folder: Path, user: str, uid: int, members: dict[int, str]) -> None:
    """`members` names one of the other teams' users for each of their groups."""
    status = _status_of(folder)
    if not (
        status
        and stat.S_ISDIR(status.st_mode)
        and stat.S_IMODE(status.st_mode) == TEAM_FOLDER_MODE
        and status.st_uid == uid
        and status.st_gid in _own_groups()
    ):
        command = ["install", "-d", "-m", "2770", "-o", user, "-g", _own_group_name(), str(folder)]
        raise NeedsAdmin(f"{user} needs a folder that is closed to others. As root: {shlex.join(command)}")
    if status.st_gid in members:
        raise NeedsAdmin(f"{members[status.st_gid]} is in the group of {folder}, and could read its files.")


def _status_of(folder: Path) -> os.stat_result | None:
    return _with_timeout(str(folder), lambda: folder.lstat() if folder.exists() else None)


def _own_groups() -> set[int]:
    return {os.getegid(), *os.getgroups()}


def _own_group_name() -> str:
    try:
        return grp.getgrgid(os.getegid()).gr_name
    except KeyError:  # A container's user may have only numbers.
        return str(os.getegid())


def _with_timeout(location: str, step: Callable[[], T]) -> T:
    """Run the step on a thread, since a call to a dead NFS server never returns."""
    try:
        answer: T = background(step).result(SECONDS)
    except TimeoutError:
        raise Unreachable(f"{location} did not answer within {SECONDS} seconds.") from None
    except OSError as error:
        raise NeedsAdmin(f"{location} cannot be used: {error.strerror}.") from None
    return answer
