import json
import random
import sys
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from botocore.stub import ANY, Stubber
from moto.server import ThreadedMotoServer

from fleet.backends.ec2 import parse
from fleet.backends.ec2.backend import Ec2Backend
from fleet.backends.errors import NeedsAdmin, NoCapacity, Rejected, Unreachable
from fleet.backends.interface import Worker, WorkerState
from tests.fleet.backends.ec2_orders import FOREIGN, KEY, METADATA_URL, ORDER, PRODUCT, SETUP, SPOT, sent


@pytest.fixture(autouse=True)
def nothing_remembered():
    parse.remembered.clear()


@pytest.fixture(scope="module")
def moto_backend():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        backend = Ec2Backend(replace(SETUP, locations=["us-east-1a", "us-east-1", "eu-west-1"]))
        clients = [backend.aws.client("ec2", region) for region in backend.regions]
        backend.aws.client("iam", "us-east-1").create_instance_profile(InstanceProfileName=ORDER.identity)
    for ec2 in clients:
        image = ec2.register_image(Name="gpus")["ImageId"]
        ec2.create_launch_template(LaunchTemplateName="gpus", LaunchTemplateData={"ImageId": image})
    yield backend
    server.stop()


@pytest.fixture
def moto(moto_backend, request):
    """The back end, and an order with a key of its own."""
    return moto_backend, replace(ORDER, key=f"gp-ourmark1-{abs(hash(request.node.name)) % 10**9}-abc123")


def of(backend, order):
    return [worker for worker in backend.workers() if worker.key == order.key]


def test_gang_is_launched_once_with_the_tags_that_bills_are_matched_by(moto):
    backend, order = moto
    order = replace(order, machines=2, metadata_url=METADATA_URL)
    workers = backend.launch(order)
    assert [(each.key, each.rank) for each in workers] == [(order.key, 0), (order.key, 1)]
    assert workers[0].product == replace(PRODUCT, gpu_type="") and workers[0].created
    assert [each.id for each in backend.launch(order)] == [each.id for each in workers]
    assert [each.state for each in of(backend, order)] == [WorkerState.RUNNING] * 2
    found = backend.aws.client("ec2", "us-east-1").describe_instances(InstanceIds=[workers[0].id])
    tags = {tag["Key"]: tag["Value"] for tag in found["Reservations"][0]["Instances"][0]["Tags"]}
    assert tags.items() >= {"gpuplan-job": "7", "gpuplan-team": "vision", "gpuplan-mark": "ourmark1"}.items()


def test_stopping_and_terminating_can_be_repeated(moto):
    backend, order = moto
    (worker,) = backend.launch(replace(order, keep_disks=True))
    for keep_disks, state in [(True, "stopped"), (True, "stopped"), (False, "gone"), (True, "gone")]:
        backend.release(worker, keep_disks=keep_disks)
        assert [each.state for each in of(backend, order)] == [state]
    backend.release(replace(worker, id="i-0123456789abcdef0"), keep_disks=False)


def test_spot_in_another_region_has_a_rate_and_is_terminated_rather_than_stopped(moto):
    backend, order = moto
    backend.launch(replace(order, product=replace(SPOT, location="eu-west-1", name="g4dn.xlarge")))
    (worker,) = of(backend, order)
    assert worker.product.purchase == "spot" and worker.product.location.startswith("eu-west-1")
    assert worker.usd_per_hour == Decimal("0.00001")
    backend.release(replace(worker, product=None), keep_disks=True)
    assert [each.state for each in of(backend, order)] == [WorkerState.GONE]


def test_gpu_instances_of_others_are_listed_and_never_released(moto):
    backend, _ = moto
    ec2, ids = backend.aws.client("ec2", "us-east-1"), []
    for name, key in [("g5.xlarge", "mine"), ("p5.48xlarge", FOREIGN), ("m5.large", "")]:
        tags = [{"ResourceType": "instance", "Tags": [{"Key": "gpuplan-key", "Value": key}]}]
        request = sent() | {"InstanceType": name, "TagSpecifications": tags, "ClientToken": name}
        ids.append(ec2.run_instances(**request)["Instances"][0]["InstanceId"])
    others = [worker for worker in backend.workers() if worker.id in ids]
    assert [worker.key for worker in others] == ["", FOREIGN]
    for worker in (*others, Worker(ids[2], KEY, WorkerState.RUNNING)):
        with pytest.raises(Rejected, match="left alone"):
            backend.release(worker, keep_disks=False)
    assert {worker.state for worker in backend.workers() if worker.id in ids} == {WorkerState.RUNNING}


def test_diagnosis_starts_nothing_and_names_what_is_wrong(moto):
    backend, _ = moto
    before = len(backend.workers())
    ec2 = backend.aws.client("ec2", "us-east-1")
    tags = [{"ResourceType": "volume", "Tags": [{"Key": "gpuplan-mark", "Value": "ourmark1"}]}]
    volume = ec2.create_volume(AvailabilityZone="us-east-1a", Size=8, TagSpecifications=tags)["VolumeId"]
    tested = Ec2Backend(replace(SETUP, locations=["us-east-1", "Virginia"]))
    tested.aws = backend.aws
    with Stubber(backend.aws.client("pricing", "us-east-1")) as pricing:
        pricing.add_client_error("get_products", "AccessDeniedException")
        findings = tested.diagnose()
    assert [finding.is_fine for finding in findings] == [False, True, True, False, False]
    assert "Virginia" in findings[0].text and "GetProducts" in findings[3].text and volume in findings[4].text
    assert len(backend.workers()) == before


def test_instance_gets_its_teams_profile_and_is_not_started_without_one(moto):
    backend, order = moto
    with pytest.raises(NeedsAdmin, match="no instance profile"):
        backend.launch(replace(order, identity=""))
    assert not of(backend, order)
    (worker,) = backend.launch(order)
    found = backend.aws.client("ec2", "us-east-1").describe_instances(InstanceIds=[worker.id])
    assert found["Reservations"][0]["Instances"][0]["IamInstanceProfile"]["Arn"].endswith("/vision-jobs")
    # What was launched without one is still adopted.
    assert [each.id for each in backend.launch(replace(order, identity=""))] == [worker.id]


def test_diagnosis_finds_two_profiles_with_one_role(moto):
    backend, _ = moto
    iam = backend.aws.client("iam", "us-east-1")
    for name in ("one", "two"):
        iam.create_role(RoleName=name, AssumeRolePolicyDocument="{}")
    for profile, role in [("a", "one"), ("b", "two"), ("c", "one")]:
        iam.create_instance_profile(InstanceProfileName=profile)
        iam.add_role_to_instance_profile(InstanceProfileName=profile, RoleName=role)
    for profile, said in [("b", "a role of its own"), ("c", "share the role one")]:
        tested = Ec2Backend(replace(SETUP, identities={"vision": "a", "speech": profile}))
        tested.aws = backend.aws
        with Stubber(backend.aws.client("pricing", "us-east-1")) as pricing:
            pricing.add_client_error("get_products", "AccessDeniedException")
            assert said in tested.diagnose()[-1].text


@pytest.fixture(scope="module")
def backend():
    return Ec2Backend(SETUP)


@pytest.fixture
def ec2(backend):
    with Stubber(backend.aws.client("ec2", "us-east-1")) as stubber:
        yield stubber
        stubber.assert_no_pending_responses()


def instance(name="i-1", state="running", **fields):
    fields = {"InstanceId": name, "InstanceType": "p5.48xlarge", "State": {"Name": state}} | fields
    return fields | {
        "Placement": {"AvailabilityZone": "us-east-1a"},
        "Tags": [{"Key": "gpuplan-key", "Value": KEY}],
    }


def lists(ec2, *instances, **paging):
    ec2.add_response("describe_instances", {"Reservations": [{"Instances": list(instances)}], **paging})


def has_gpus(ec2):
    ec2.add_response("describe_instance_types", {"InstanceTypes": [{"GpuInfo": {"Gpus": [{"Count": 8}]}}]})


def spot_row(zone, price, day):
    return {"AvailabilityZone": zone, "SpotPrice": price, "Timestamp": datetime(2026, 3, day, tzinfo=UTC)}


def test_launch_sends_what_was_shown_with_the_key_as_token(backend, ec2):
    request = sent(machines=2, metadata_url=METADATA_URL)
    assert (request["ClientToken"], request["MinCount"], request["MaxCount"]) == (KEY, 2, 2)
    assert (
        request["MetadataOptions"].items() >= {"HttpTokens": "required", "HttpPutResponseHopLimit": 2}.items()
    )
    assert [each["ResourceType"] for each in request["TagSpecifications"]] == ["instance", "volume"]
    lists(ec2)
    ec2.add_response("run_instances", {"Instances": [instance(state="pending")]}, request | {"UserData": ANY})
    ec2.add_client_error("describe_instance_types", "UnauthorizedOperation")
    (worker,) = backend.launch(replace(ORDER, machines=2, metadata_url=METADATA_URL))
    assert (worker.state, worker.product.gpus) == (WorkerState.STARTING, 0)
    assert backend.aws.client("ec2", "us-east-1").meta.config.retries["total_max_attempts"] == 1


def test_spot_is_one_time_and_has_a_highest_price_only_if_ordered():
    options = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
    assert sent(product=SPOT)["InstanceMarketOptions"] == {"MarketType": "spot", "SpotOptions": options}
    assert (
        sent(product=SPOT, max_usd_per_hour="31.5")["InstanceMarketOptions"]["SpotOptions"]["MaxPrice"]
        == "31.5"
    )
    assert "InstanceMarketOptions" not in sent(max_usd_per_hour="31.5")


def test_shutdown_stops_only_an_on_demand_instance_that_keeps_its_disks():
    requests = sent(), sent(keep_disks=True), sent(keep_disks=True, product=SPOT)
    assert [each["InstanceInitiatedShutdownBehavior"] for each in requests] == [
        "terminate",
        "stop",
        "terminate",
    ]


@pytest.mark.parametrize(
    ("location", "region", "is_zone"),
    [
        ("ap-southeast-2", "ap-southeast-2", False),
        ("us-gov-west-1b", "us-gov-west-1", True),
        ("us-west-2-lax-1a", "us-west-2", True),
    ],
)
def test_location_is_a_region_or_a_zone(backend, location, region, is_zone):
    request = backend.request(replace(ORDER, product=replace(PRODUCT, location=location)))
    assert (request["region"], "Placement" in request["RunInstances"]) == (region, is_zone)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"product": replace(PRODUCT, name="h100-sxm")}, NeedsAdmin, "instance type"),
        ({"product": replace(PRODUCT, location="")}, NeedsAdmin, "region or zone"),
        ({"product": replace(PRODUCT, location="us-west-2")}, NeedsAdmin, "nothing would watch"),
        ({"machines": 2}, NeedsAdmin, "ranks"),
        ({"key": FOREIGN}, Rejected, "installation"),
        ({"image": "--privileged"}, Rejected, "image"),
        ({"secrets": {"A": "../speech/hub"}}, Rejected, "secret"),
        ({"secrets": {"DOCKER_HOST": "hub"}}, Rejected, "secret"),
        ({"environment": {"A": random.Random(1).randbytes(16_000).hex()}}, Rejected, "16 KB"),
    ],
)
def test_wrong_order_is_refused_without_a_call(backend, ec2, change, error, words):
    with pytest.raises(error, match=words):
        backend.launch(replace(ORDER, **change))


@pytest.mark.parametrize(
    ("code", "status", "error"),
    [
        ("InsufficientInstanceCapacity", 500, NoCapacity),
        ("Unsupported", 400, NoCapacity),
        ("SpotMaxPriceTooLow", 400, NoCapacity),
        ("VcpuLimitExceeded", 400, NeedsAdmin),
        ("MaxSpotInstanceCountExceeded", 400, NeedsAdmin),
        ("UnauthorizedOperation", 403, NeedsAdmin),
        ("InvalidLaunchTemplateName.NotFoundException", 400, NeedsAdmin),
        ("ReservationCapacityExceeded", 400, NoCapacity),
        ("InsufficientCapacityOnHost", 500, NoCapacity),
        ("InsufficientVolumeCapacity", 500, NoCapacity),
        ("Server.InsufficientInstanceCapacity", 500, NoCapacity),
        ("InvalidParameterValue", 400, NeedsAdmin),
        ("InvalidParameterCombination", 400, NeedsAdmin),
        ("InvalidCapacityReservationId.NotFound", 400, NeedsAdmin),
        ("InvalidPlacementGroup.Unknown", 400, NeedsAdmin),
        ("InvalidNetworkInterface.InUse", 400, NeedsAdmin),
        ("UnsupportedOperation", 400, NeedsAdmin),
        ("ACodeOfNextYear", 400, NeedsAdmin),
        ("InvalidUserData.Malformed", 400, Rejected),
        ("RequestResourceCountExceeded", 400, Unreachable),
        ("RequestLimitExceeded", 503, Unreachable),
        ("InternalError", 500, Unreachable),
    ],
)
def test_errors_of_a_launch_are_told_apart(backend, ec2, code, status, error):
    lists(ec2)
    ec2.add_client_error("run_instances", code, http_status_code=status)
    with pytest.raises(error, match=code):
        backend.launch(ORDER)


@pytest.mark.parametrize(
    ("code", "message", "error"),
    [
        (
            "Unsupported",
            "Your instance type is not supported in your requested Availability Zone",
            NoCapacity,
        ),
        ("Unsupported", "The requested configuration is currently not supported.", NeedsAdmin),
        ("InvalidParameterValue", "User data is limited to 16384 bytes", Rejected),
        ("InvalidParameterValue", "Volume of 90000GiB is too large; maximum is 65536GiB", Rejected),
        ("InvalidBlockDeviceMapping", "Volume of size 8GB is smaller than snapshot", NeedsAdmin),
    ],
)
def test_a_general_code_is_told_apart_by_its_message(backend, ec2, code, message, error):
    lists(ec2)
    ec2.add_client_error("run_instances", code, message)
    with pytest.raises(error, match=code):
        backend.launch(ORDER)


def test_a_template_whose_disk_cannot_be_enlarged_needs_an_admin(backend, ec2):
    for versions in ([], [{"LaunchTemplateData": {"ImageId": "ami-1"}}]):
        lists(ec2)
        ec2.add_response("describe_launch_template_versions", {"LaunchTemplateVersions": versions})
        if versions:
            ec2.add_response("describe_images", {"Images": [{"RootDeviceType": "instance-store"}]})
        with pytest.raises(NeedsAdmin, match="launch template"):
            backend.launch(replace(ORDER, disk_gb=100))


def test_used_token_adopts_and_is_never_a_refusal(backend, ec2):
    for then in (
        lambda: lists(ec2),
        lambda: ec2.add_client_error("describe_instances", "AuthFailure"),
        lambda: lists(ec2, instance()),
    ):
        lists(ec2)
        ec2.add_client_error("run_instances", "IdempotentParameterMismatch")
        then()
    has_gpus(ec2)
    for _ in range(2):
        with pytest.raises(Unreachable):
            backend.launch(ORDER)
    assert [worker.id for worker in backend.launch(ORDER)] == ["i-1"]


def test_listing_follows_pages_and_says_why_an_instance_ended(backend, ec2):
    codes = ["Server.SpotInstanceTermination", "Client.InternalError", "Client.InstanceInitiatedShutdown"]
    ended = [instance(code, "terminated", StateReason={"Code": code, "Message": code}) for code in codes]
    lists(ec2, ended[0], NextToken="more")
    lists(ec2, *ended[1:], NextToken="")
    lists(ec2, *ended)
    has_gpus(ec2)
    assert [
        (each.reason, each.was_reclaimed, each.is_rejected and each.needs_admin) for each in backend.workers()
    ] == [
        (codes[0], True, False),
        (codes[1], False, True),
        (codes[2], False, False),
    ]
    lists(ec2, ended[0], NextToken="more")
    ec2.add_client_error("describe_instances", "RequestLimitExceeded", http_status_code=503)
    with pytest.raises(Unreachable):
        backend.workers()


def test_spot_rate_is_remembered_a_while_and_its_failure_hides_nothing(backend, ec2, clock):
    def rate(then=None):
        lists(ec2, instance(InstanceLifecycle="spot"))
        lists(ec2)
        if then:
            has_gpus(ec2)
            then()
        return backend.workers()[0].usd_per_hour

    history = {"SpotPriceHistory": [spot_row("us-east-1a", "30.1", 1)]}
    assert rate(lambda: ec2.add_response("describe_spot_price_history", history)) == rate() == Decimal("30.1")
    clock.shift(301)
    assert rate(lambda: ec2.add_client_error("describe_spot_price_history", "UnauthorizedOperation")) is None


def test_spot_price_of_a_region_is_the_latest_of_its_dearest_zone(backend, ec2):
    first = [spot_row("us-east-1a", "20", 2), spot_row("us-east-1b", "25.5", 2)]
    for rows, token in ((first, "more"), ([spot_row("us-east-1a", "90", 1)], ""), ([], "")):
        ec2.add_response("describe_spot_price_history", {"SpotPriceHistory": rows, "NextToken": token})
    assert backend.price(replace(SPOT, location="us-east-1")) == Decimal("25.5")
    with pytest.raises(NoCapacity):
        backend.price(SPOT)


def test_on_demand_price_leaves_out_capacity_blocks(backend):
    def offer(market, usd):
        terms = {"OnDemand": {"a": {"priceDimensions": {"b": {"unit": "Hrs", "pricePerUnit": {"USD": usd}}}}}}
        return json.dumps({"product": {"attributes": {"marketoption": market}}, "terms": terms})

    with Stubber(backend.aws.client("pricing", "us-east-1")) as pricing:
        pricing.add_response(
            "get_products", {"PriceList": [offer("CapacityBlock", "99")], "NextToken": "more"}
        )
        pricing.add_response("get_products", {"PriceList": [offer("OnDemand", "55.0400000000")]})
        pricing.add_response("get_products", {"PriceList": [offer("OnDemand", "0.0000000000")]})
        assert backend.price(PRODUCT) == Decimal("55.04")
        with pytest.raises(NoCapacity):
            backend.price(PRODUCT)


def test_closed_port_is_unreachable_and_a_missing_profile_is_for_the_admin():
    with pytest.raises(Unreachable):
        Ec2Backend(SETUP).workers()
    with pytest.raises(NeedsAdmin, match="profile"):
        Ec2Backend(replace(SETUP, profile="missing")).workers()


def test_request_can_be_shown_without_boto3(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)
    assert sent()
    with pytest.raises(NeedsAdmin, match="pip install"):
        Ec2Backend(SETUP).launch(ORDER)


@pytest.mark.parametrize(
    ("of_template", "size"), [({}, 75 + 120), ({"VolumeSize": 200, "Encrypted": True}, 320)]
)
def test_root_volume_grows_by_the_jobs_disks(backend, ec2, of_template, size):
    scratch = {"DeviceName": "/dev/sdb", "VirtualName": "ephemeral0"}
    own = [{"DeviceName": "/dev/xvda", "Ebs": of_template}] if of_template else []
    template = {"ImageId": "ami-1", "BlockDeviceMappings": [scratch, *own]}
    volumes = [{"DeviceName": "/dev/xvda", "Ebs": {"VolumeSize": 75}}]
    root = {"DeviceName": "/dev/xvda", "Ebs": of_template | {"VolumeSize": size, "DeleteOnTermination": True}}
    ec2.add_response("describe_instances", {"Reservations": []})
    ec2.add_response(
        "describe_launch_template_versions", {"LaunchTemplateVersions": [{"LaunchTemplateData": template}]}
    )
    ec2.add_response(
        "describe_images", {"Images": [{"RootDeviceName": "/dev/xvda", "BlockDeviceMappings": volumes}]}
    )
    request = sent() | {"BlockDeviceMappings": [scratch, root], "UserData": sent()["UserData"].encode()}
    ec2.add_response("run_instances", {"Instances": []}, request)
    assert backend.launch(replace(ORDER, disk_gb=100, volume_gb=20)) == []
