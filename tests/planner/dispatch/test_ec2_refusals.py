"""What becomes of a job that EC2 refuses. Its answers are stand-ins, at the level of boto3's client."""

from decimal import Decimal

import pytest
from botocore.exceptions import ClientError
from django.utils import timezone

from fleet.backends.ec2.backend import Ec2Backend
from fleet.backends.ec2.client import Aws
from planner.dispatch.reconciler import reconcile
from planner.models import Alarm
from tests.company import fresh
from tests.planner.dispatch.launching import give, rent, submit


class Refusing:
    def __init__(self, code, message):
        self.error = {
            "Error": {"Code": code, "Message": message},
            "ResponseMetadata": {"HTTPStatusCode": 400},
        }

    def describe_instances(self, **filters):
        return {"Reservations": []}

    def run_instances(self, **request):
        raise ClientError(self.error, "RunInstances")


def launched(company, folder, monkeypatch, ec2):
    monkeypatch.setattr(Aws, "client", lambda *_: ec2)
    monkeypatch.setattr(Ec2Backend, "price", lambda *_: Decimal(24))
    give(company, rent(company, "p5.48xlarge", "eu-north-1", 8), folder, "ec2", launch_template="gpus")
    job = submit(company)
    company.plan()
    company.clock.move_to(fresh(job).planned_start)
    for _ in range(4):
        reconcile(timezone.now)
        company.clock.shift(30)
    return job.launches.get()


@pytest.mark.parametrize(
    ("code", "message", "ending", "alarms"),
    [
        ("ReservationCapacityExceeded", "The reservation has no sufficient capacity.", "no_capacity", 0),
        ("InvalidParameterCombination", "The architecture of the AMI does not match.", "needs_admin", 1),
    ],
)
def test_the_job_outlives_a_full_reservation_and_a_faulty_template(
    company, tmp_path, monkeypatch, code, message, ending, alarms
):
    launch = launched(company, tmp_path, monkeypatch, Refusing(code, message))
    assert (launch.ending, bool(launch.closed_at), launch.job.state) == (ending, True, "waiting")
    assert [message in alarm.text for alarm in Alarm.objects.all()] == [True] * alarms


class WithoutItsKey:
    """Accepts an instance whose disk cannot be decrypted."""

    instances = ()

    def describe_instances(self, **filters):
        reason = {"Code": "Client.InvalidKMSKey.InvalidState", "Message": "The KMS key is disabled."}
        ended = [each | {"State": {"Name": "terminated"}, "StateReason": reason} for each in self.instances]
        return {"Reservations": [{"Instances": ended}]}

    def describe_instance_types(self, **names):
        return {"InstanceTypes": [{"GpuInfo": {"Gpus": [{"Count": 8}]}}]}

    def run_instances(self, **request):
        named = {"InstanceId": "i-1", "InstanceType": request["InstanceType"], "State": {"Name": "pending"}}
        self.instances = [named | {"Tags": request["TagSpecifications"][0]["Tags"]}]
        return {"Instances": self.instances}

    def get_console_output(self, **instance):
        return {}


def test_the_job_outlives_an_instance_whose_disks_cannot_be_made(company, tmp_path, monkeypatch):
    launch = launched(company, tmp_path, monkeypatch, WithoutItsKey())
    assert (launch.ending, bool(launch.closed_at), launch.job.state) == ("needs_admin", True, "waiting")
    assert "KMS key" in Alarm.objects.get().text
