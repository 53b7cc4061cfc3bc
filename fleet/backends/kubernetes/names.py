GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "alibabacloud.com/gpu-count")
PRODUCT_LABELS = (
    *("nvidia.com/gpu.product", "amd.com/gpu.product-name", "alibabacloud.com/gpu-card-model"),
    *("cloud.google.com/gke-accelerator", "node.kubernetes.io/instance-type"),
)
JOB_LABEL = "gpuplan.io/job"
KEY_LABEL, MARK_LABEL = "gpuplan.io/key", "gpuplan.io/mark"
OWNER_LABEL = "job-name"  # Kubernetes sets it on a Job's pods, and it outlives the Job.
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
