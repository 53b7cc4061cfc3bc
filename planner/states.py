"""The fixed vocabularies of jobs and runs, shared by the models and by pure planning."""

from core.choices import Choices


class Kind(Choices):
    INFERENCE = "inference", "Online inference"
    TRAINING = "training", "Training"
    FINETUNE = "finetune", "Fine-tuning"
    BATCH = "batch", "Batch inference"
    EXPERIMENT = "experiment", "Experiment"


class JobState(Choices):
    WAITING = "waiting", "Waiting"
    PROVISIONING = "provisioning", "Preparing"
    RUNNING = "running", "Running"
    PAUSED = "paused", "Paused"
    COMPLETED = "completed", "Completed"
    FAILED = "failed", "Failed"
    CANCELLED = "cancelled", "Cancelled"
    MISSED = "missed", "Not served"
    UNKNOWN = "unknown", "Ended, outcome not known"
    HELD = "held", "Held in its scheduler"  # Only an outside job. It is closed until it is released.


class RunState(Choices):
    QUEUED = "queued", "Queued"
    PROVISIONING = "provisioning", "Preparing"
    RUNNING = "running", "Running"
    COMPLETED = "completed", "Completed"
    CHECKPOINTED = "checkpointed", "Checkpointed"
    RETRYABLE = "retryable", "Interrupted, will resume"
    FAILED = "failed", "Failed"
    CANCELLED = "cancelled", "Cancelled"
    UNKNOWN = "unknown", "Ended, outcome not known"


class Trust(Choices):
    ASSUMED = "assumed", "Assumed"
    CONFIRMED = "confirmed", "Confirmed"
    DISMISSED = "dismissed", "Dismissed"


class Cleanup(Choices):
    TERMINATE = "terminate", "Terminate, once the output is safe"
    STOP = "stop", "Stop, and keep its disks"


class Ending(Choices):
    """Why a launch ends."""

    COMPLETED = "completed", "Completed"
    EXITED = "exited", "Its program ended"
    FAILED = "failed", "Its program failed"
    UNSAVED = "unsaved", "Its output is not in the durable location"
    LOST = "lost", "Its machine was lost"
    RECLAIMED = "reclaimed", "Its machine was reclaimed"
    PAUSED = "paused", "Paused"
    CANCELLED = "cancelled", "Cancelled"
    CEILING = "ceiling", "Stopped before its cost limit"
    TIME_LIMIT = "time_limit", "Stopped at its maximum active time"
    DEADLINE = "deadline", "Its deadline has passed"
    REJECTED = "rejected", "The request was rejected"
    NO_CAPACITY = "no_capacity", "No capacity"
    NO_ANSWER = "no_answer", "The provider did not answer"
    NEEDS_ADMIN = "needs_admin", "It was refused, and needs an admin"
    PRICE = "price", "The price has risen"
    MISMATCH = "mismatch", "The machine differs from the request"
    WITHDRAWN = "withdrawn", "Withdrawn"
    ALREADY_COMPLETE = "already_complete", "An earlier run has completed it"
    ALREADY_RUNNING = "already_running", "An earlier run is still going"


KINDS_WITH_DEADLINE = (Kind.FINETUNE, Kind.BATCH)
STARTED_JOB_STATES = (JobState.PROVISIONING, JobState.RUNNING, JobState.PAUSED)
OPEN_JOB_STATES = (JobState.WAITING, *STARTED_JOB_STATES)
OPEN_RUN_STATES = (RunState.QUEUED, RunState.PROVISIONING, RunState.RUNNING)
