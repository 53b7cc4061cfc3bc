GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "alibabacloud.com/gpu-count")
PRODUCT_LABELS = (
    *("nvidia.com/gpu.product", "amd.com/gpu.product-name", "alibabacloud.com/gpu-card-model"),
    *("cloud.google.com/gke-accelerator", "node.kubernetes.io/instance-type"),
)
JOB_LABEL = "gpuplan.io/job"
