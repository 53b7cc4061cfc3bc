"""The fixed vocabularies of jobs and runs, shared by the models and by pure planning."""

from django.db.models import TextChoices


class Kind(TextChoices):
    INFERENCE = "inference", "Online inference"
    TRAINING = "training", "Training"
    FINETUNE = "finetune", "Fine-tuning"
    BATCH = "batch", "Batch inference"
    EXPERIMENT = "experiment", "Experiment"


class JobState(TextChoices):
    WAITING = "waiting", "Waiting"
    PROVISIONING = "provisioning", "Preparing"
    RUNNING = "running", "Running"
    PAUSED = "paused", "Paused"
    COMPLETED = "completed", "Completed"
    FAILED = "failed", "Failed"
    CANCELLED = "cancelled", "Cancelled"
    MISSED = "missed", "Not served"


class RunState(TextChoices):
    QUEUED = "queued", "Queued"
    PROVISIONING = "provisioning", "Provisioning"
    RUNNING = "running", "Running"
    COMPLETED = "completed", "Completed"
    CHECKPOINTED = "checkpointed", "Checkpointed"
    RETRYABLE = "retryable", "Retryable"
    FAILED = "failed", "Failed"
    CANCELLED = "cancelled", "Cancelled"


class Trust(TextChoices):
    ASSUMED = "assumed", "Assumed"
    CONFIRMED = "confirmed", "Confirmed"
    DISMISSED = "dismissed", "Dismissed"


KINDS_WITH_DEADLINE = (Kind.FINETUNE, Kind.BATCH)
STARTED_JOB_STATES = (JobState.PROVISIONING, JobState.RUNNING, JobState.PAUSED)
OPEN_JOB_STATES = (JobState.WAITING, *STARTED_JOB_STATES)
OPEN_RUN_STATES = (RunState.QUEUED, RunState.PROVISIONING, RunState.RUNNING)
