"""What schedulers say and are told. Nothing here knows a model."""
