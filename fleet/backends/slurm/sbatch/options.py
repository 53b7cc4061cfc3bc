"""sbatch's options, and what gpuplan does with each."""

SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint",
    "c": "cpus-per-task", "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus",
    "H": "hold", "h": "help", "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses",
    "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks", "O": "overcommit", "o": "output",
    "p": "partition", "Q": "quiet", "q": "qos", "S": "core-spec", "s": "oversubscribe", "t": "time",
    "V": "version", "v": "verbose", "W": "wait", "w": "nodelist", "x": "exclude",
}  # fmt: skip
ALIASES = {"tasks-per-node": "ntasks-per-node", "workdir": "chdir", "cluster": "clusters"}
# These take no value, or take one only after an equals sign.
FLAGS = {
    *("contiguous", "exclusive", "get-user-env", "help", "hold", "ignore-pbs", "nice", "no-kill"),
    *("no-requeue", "oom-kill-step", "overcommit", "oversubscribe", "parsable", "propagate", "quiet"),
    *("reboot", "requeue", "resv-ports", "spread-job", "stepmgr", "test-only", "usage", "use-min-nodes"),
    *("verbose", "version", "wait"),
}

# These become fields of the job.
FIELDS = {"account", "array", "begin", "deadline", "dependency", "export", "job-name", "time"}
# These give its size. A launch states them anew, for the GPUs that the plan has chosen.
SIZE = {
    *("nodes", "gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task"),
    *("ntasks", "ntasks-per-node", "ntasks-per-gpu"),
}
# On Slurm, gpuplan carries these out itself, so that it has the log too.
FILES = {"chdir", "output", "error", "input", "open-mode"}
PASSED_ON = {
    *("acctg-freq", "batch", "bb", "bbf", "constraint", "container", "container-id", "contiguous"),
    *("core-spec", "cores-per-socket", "cpu-freq", "cpus-per-gpu", "cpus-per-task", "delay-boot"),
    *("distribution", "exclude", "exclusive", "extra", "extra-node-info", "gpu-bind", "gpu-freq"),
    *("gres-flags", "hint", "licenses", "mail-type", "mail-user", "mem", "mem-bind", "mem-per-cpu"),
    *("mem-per-gpu", "mincpus", "network", "no-kill", "ntasks-per-core", "ntasks-per-socket"),
    *("oom-kill-step", "overcommit", "power", "prefer", "profile", "propagate", "resv-ports", "segment"),
    *("sockets-per-node", "stepmgr", "switches", "thread-spec", "threads-per-core", "tmp", "tres-bind"),
    *("wait-all-nodes", "wckey"),
}
_IGNORED_BECAUSE = {
    "the plan chooses the place": (
        *("partition", "clusters", "cluster-constraint", "nodelist", "nodefile", "reservation"),
        *("oversubscribe", "spread-job", "use-min-nodes", "reboot"),
    ),
    "the plan decides when it runs": ("qos", "nice", "priority", "time-min", "kill-on-invalid-dep"),
    "gpuplan decides as whom it runs": ("uid", "gid", "mcs-label"),
    "it gets its user's login environment": ("export-file", "get-user-env"),
    "gpuplan retries a job that is safe to rerun": ("requeue", "no-requeue"),
    "gpuplan uses it to follow and stop the job": ("comment", "signal"),
    "it is only for the sbatch command": (
        *("help", "usage", "version", "parsable", "quiet", "verbose", "wait", "wrap", "ignore-pbs"),
    ),
}
IGNORED = {name: reason for reason, names in _IGNORED_BECAUSE.items() for name in names}
# Ignoring one of these would start a job that was not meant to start.
REFUSED = {
    "hold": "gpuplan cannot hold a job. Give it a --begin or a --dependency.",
    "test-only": "Use gpuplan submit --dry-run.",
}
KNOWN = {*FIELDS, *SIZE, *FILES, *PASSED_ON, *IGNORED, *REFUSED}
