"""Pods at RunPod, through its REST API v2."""
