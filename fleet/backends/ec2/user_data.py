"""The script that an instance runs when it first boots. Whatever a user wrote is one quoted word in it."""

import gzip
import re
import shlex

from fleet.backends.ec2.regions import region_of
from fleet.backends.errors import NeedsAdmin, Rejected
from fleet.backends.interface import BackendConfig, Order
from fleet.backends.runner.embedding import runner_command, runner_variables
from fleet.choices import Purchase

MAX_BYTES = 16 * 1024
WORK = "/gpuplan-work"
# Secrets pass through the environment of the docker client, which these would steer.
RESERVED = re.compile(r"(GPUPLAN|DOCKER|LD|BASH)_.*|PATH|HOME|E?UID|PPID|SHELLOPTS|BASHOPTS|BASHPID")
NVIDIA = ["--gpus", "all"]
AMD = ["--device", "/dev/kfd", "--device", "/dev/dri", "--group-add", "video"]

# Every way out shuts the instance down, since an idle one costs as much as a busy one.
BEGIN = """\
trap 'shutdown -h now' EXIT
if [ -n "$kill_at" ]; then
  minutes=$(( (kill_at - $(date +%s)) / 60 ))
  [ "$minutes" -gt 0 ] && shutdown -h "+$minutes" || exit 1
fi
metadata() {
  local get=(curl -fsS --noproxy '*' --max-time 5 --retry 5) token
  token=$("${get[@]}" -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' "$url/latest/api/token") &&
    "${get[@]}" -H "X-aws-ec2-metadata-token: $token" "$url/latest/meta-data/$1"
}
secret() {
  local value
  value=$(aws ssm get-parameter --region "$region" --name "$2" --with-decryption \\
    --query Parameter.Value --output text) || exit 1
  secrets+=("$1=$value")
}
rank=0 secrets=()
if [ "$machines" -gt 1 ]; then rank=$(metadata ami-launch-index) || exit 1; fi
work=$(mktemp -d "${TMPDIR:-/var/tmp}/gpuplan.XXXXXX") && chmod 1777 "$work" || exit 1
"""
# A signal ends `wait` early, so it is repeated until the container has ended.
RUN = """\
(for each in "${secrets[@]}"; do export "$each"; done; exec docker run "$@") &
child=$!
trap 'signalled=1; kill -TERM "$child"' TERM INT
while signalled=; wait "$child"; status=$?; [ -n "$signalled" ]; do :; done
"""
# Exit code 74: the output is only on this machine. If its disks cannot be made to outlast a shutdown, it
# stays up until it is released or its time is over.
UNSAVED = """\
keep_disks() {
  local id
  if [ -n "$url" ]; then id=$(metadata instance-id); else id=$(cloud-init query instance_id); fi || return
  local modify=(aws ec2 modify-instance-attribute --region "$region" --instance-id "$id")
%s
}
if [ "$status" = 74 ] && ! keep_disks; then trap - EXIT; fi
"""
STOP_INSTEAD = """  "${modify[@]}" --instance-initiated-shutdown-behavior Value=stop"""
KEEP_VOLUMES = """\
  local device devices
  devices=$(aws ec2 describe-instances --region "$region" --instance-ids "$id" --output text \\
    --query 'Reservations[].Instances[].BlockDeviceMappings[].DeviceName') && [ -n "$devices" ] || return
  for device in $devices; do
    "${modify[@]}" --block-device-mappings "DeviceName=$device,Ebs={DeleteOnTermination=false}" || return
  done"""


def stops_at_shutdown(order: Order) -> bool:
    """Whether a shutdown keeps the disks. A one-time spot instance cannot be stopped."""
    return order.keep_disks and order.product.purchase != Purchase.SPOT


def user_data(order: Order, config: BackendConfig) -> str:
    if order.machines > 1 and not order.metadata_url:
        raise NeedsAdmin("Several instances need the metadata service's address to find their ranks.")
    order.check_secrets(RESERVED)
    secrets = {variable: f"/gpuplan/{order.team_prefix}/{name}" for variable, name in order.secrets.items()}
    settings = {
        "kill_at": "" if order.kill_at is None else str(int(order.kill_at)),
        "machines": str(int(order.machines)),
        "region": region_of(order.product.location),
        "url": order.metadata_url.rstrip("/"),
    }
    container = shlex.join(_container(order, config))
    parts = [
        "#!/bin/bash\n",
        " ".join(f"{name}={shlex.quote(value)}" for name, value in settings.items()) + "\n",
        BEGIN,
        *(f"secret {shlex.join(pair)}\n" for pair in sorted(secrets.items())),
        *_make_folders(order, config),
        f'set -- --env "GPUPLAN_RANK=$rank" --volume "$work:{WORK}" {container}\n',
        RUN,
    ]
    if not stops_at_shutdown(order):
        parts.append(UNSAVED % (KEEP_VOLUMES if order.product.purchase == Purchase.SPOT else STOP_INSTEAD))
    script = "".join([*parts, 'exit "$status"\n'])
    if (size := len(packed(script))) > MAX_BYTES:
        raise Rejected(
            f"The job's command, paths and environment are {size - MAX_BYTES:,} bytes too long for EC2, "
            "whose user data holds 16 KB after compression. Move some of them into the image."
        )
    return script


def packed(script: str) -> bytes:
    """Return the script as it is sent. cloud-init unpacks one that has to be compressed to fit."""
    data = script.encode()
    return data if len(data) <= MAX_BYTES else gzip.compress(data, mtime=0)


def _make_folders(order: Order, config: BackendConfig) -> list[str]:
    """Create the job's folders with the shared folder's mode. Without that folder the script exits."""
    if not (folders := order.mounts(config.folder)):
        return []
    return [
        f"mode=$(stat -L -c %a {shlex.quote(config.folder)}) || exit 1\n",
        f"for each in {shlex.join(folders)}; do\n",
        '  [ -e "$each" ] || mkdir -p -m "$mode" "$each" || exit 1\ndone\n',
    ]


def _container(order: Order, config: BackendConfig) -> list[str]:
    order.check_image("EC2")
    words = ["--name", order.key, "--init", "--network", "host", "--ipc", "host"]
    words += ["--stop-timeout", str(order.grace_seconds), *(AMD if order.is_amd else NVIDIA)]
    if order.cpus:
        words += ["--cpus", str(order.cpus)]
    if order.memory_gb:
        words += ["--memory", f"{order.memory_gb}g"]
    if config.folder:
        if not re.fullmatch(r'/[^,"\n]*', config.folder):
            raise NeedsAdmin("The shared folder must be an absolute path without commas or quotes.")
        for folder in order.mounts(config.folder):
            if re.search(r'[,"]', folder):
                raise Rejected(f"EC2 cannot mount {folder}, which has a comma or a quote in its name.")
            words += ["--mount", f"type=bind,source={folder},target={folder}"]
    for name, value in sorted((runner_variables(order) | {"GPUPLAN_WORK": WORK}).items()):
        words += ["--env", f"{name}={value}"]
    for name in sorted(order.secrets):
        words += ["--env", name]
    program, *arguments = runner_command()
    return [*words, "--entrypoint", program, order.image, *arguments]
