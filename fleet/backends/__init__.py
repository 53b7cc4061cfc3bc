"""Reading from and launching on schedulers and providers. Nothing here imports a model."""
