"""What an operator watches: processes, probes, metrics and logs."""
