"""What Slurm's job states, pending reasons and node states mean."""

import re

from fleet.backends.cluster_state import Cap, Phase

# Any other state holds its GPUs. So does a suspended job: Slurm gives them to no other.
PHASES = {"COMPLETED": Phase.COMPLETED, "CANCELLED": Phase.CANCELLED, "REVOKED": Phase.CANCELLED}
PHASES |= dict.fromkeys(["PENDING", "REQUEUED", "REQUEUE_FED", "EXPEDITING"], Phase.PENDING)
PHASES |= dict.fromkeys(["REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"], Phase.HELD)
PHASES |= dict.fromkeys(
    ["FAILED", "TIMEOUT", "DEADLINE", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "PREEMPTED"], Phase.FAILED
)
PHASES |= dict.fromkeys(["LAUNCH_FAILED", "RECONFIG_FAIL"], Phase.FAILED)
# After these, Slurm may queue the job again, which it then counts as submitted anew.
REQUEUES = ("REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL")

# The request itself breaks a rule. InvalidAccount is no such reason: without accounting, it comes and goes.
NEVER_STARTS = re.compile(
    r"PartitionTimeLimit|BadConstraints|InvalidQOS|(Account|QOS)NotAllowed|DependencyNeverSatisfied"
    r"|(QOS|Assoc)Max\w*Per(Job|Node)|QOSMin|MaxMemPerLimit"
)
# Free GPUs would not start it. Some reasons are sentences, such as "launch failed requeued held".
WAITS_FOR_OTHER_THINGS = re.compile(
    r"JobHeld|JobHold|.*requeued[ _]held|Dependency|BeginTime|JobArrayTaskLimit|Partition(Down|Inactive)"
    r"|Reservation|Licenses|BurstBuffer|FedJobLock|DeadLine|QOSUsageThreshold"
    r"|(QOS|Assoc)Grp(Wall|(?!\w*RunMinutes)\w*Minutes)",  # A budget is used up.
    re.IGNORECASE,
)
# It asks for more nodes than its partition has or allows, or some of them are out of service.
LACKS_NODES = re.compile("Partition(NodeLimit|Config)")
CAPS = {
    Cap.ARRAY: re.compile("JobArrayTaskLimit"),
    Cap.USER: re.compile(r"\w*PerUser|AssocMaxJobs"),
    Cap.ACCOUNT: re.compile(r"\w*PerAccount|(QOS|Assoc)Grp|(QOS|Association)(Job|Resource|Time)Limit"),
}

# A node's state ends in a flag. These take no job: * does not answer, $ is reserved for maintenance,
# @ waits for a reboot and ^ is rebooting. Those of power saving (~ # ! %) and of backfill (-) do.
DOWN = re.compile(r"down(?<!power_down)(?<!powered_down)(?<!powering_down)|fail|inval|unk|future|\*")
OUT_OF_SERVICE = re.compile(r"drain|maint|reserved|reboot|perfctrs|blocked|[$@^]")
# sacctmgr abbreviates these.
SHORT_STATES = {"drng": "draining", "futr": "future", "resv": "reserved", "boot": "reboot", "npc": "perfctrs"}
FLAGS = {"*": "not responding", "$": "maintenance", "@": "reboot requested", "^": "rebooting"}


def phase_of(state: str) -> Phase:
    """sacct adds who cancelled a job, and a plus to what it has cut short."""
    return PHASES.get(state.partition(" ")[0].rstrip("+"), Phase.RUNNING)


def cap_of(reason: str) -> Cap | None:
    return next((cap for cap, reasons in CAPS.items() if reasons.match(reason)), None)


def node_fault(state: str, reason: str) -> tuple[str, bool]:
    """Return why a node takes no new job, if so, and whether it is down."""
    state = re.sub("^[a-z]+", lambda word: SHORT_STATES.get(word[0], word[0]), state.lower())
    is_down = bool(DOWN.search(state))
    if not (is_down or OUT_OF_SERVICE.search(state)):
        return "", False
    name = state.rstrip("*~#!%$@^+-")
    if not (DOWN.search(name) or OUT_OF_SERVICE.search(name)):
        name = FLAGS.get(state[-1], name)
    return ": ".join(filter(None, [name, "" if reason == "none" else reason])), is_down
