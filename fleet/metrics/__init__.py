"""What dcgm-exporter measures, read from its text or from Prometheus. No models."""
