"""The order that the EC2 tests vary."""

from dataclasses import replace

from fleet.backends.ec2.backend import Ec2Backend
from fleet.backends.interface import BackendConfig, Order, Product

KEY, FOREIGN = "gp-ourmark1-7-abc123", "gp-another1-7-abc123"
SETUP = BackendConfig(installation_id="ourmark1", launch_template="gpus", locations=["us-east-1a"])
PRODUCT = Product("H100", 8, "on_demand", "p5.48xlarge", "us-east-1a")
SPOT = replace(PRODUCT, purchase="spot")
ORDER = Order(
    KEY, 7, "Train", "vision", PRODUCT, 1, "python train.py", 0, "s3://b/state", "s3://b/out", image="train:1"
)
ORDER = replace(ORDER, identity="vision-jobs")
METADATA_URL = "http://127.0.0.1:9"


def sent(setup=SETUP, **change):
    return Ec2Backend(setup).request(replace(ORDER, **change))["RunInstances"]
