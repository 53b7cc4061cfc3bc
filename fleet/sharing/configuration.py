"""The files that make a cluster's nodes offer the slices that are planned on."""

import re
import shlex
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from fleet.sharing.names import GROUP_LABEL, MPS_PER_GPU, device_resource, slurm_feature
from fleet.sharing.setups import Setup
from fleet.sharing.slices import Mode

NAMESPACE, PLUGIN_MAP, MIG_MAP = "gpu-operator", "gpuplan-device-plugin", "gpuplan-mig"
WHOLE, NO_MIG = "whole-gpus", "all-disabled"
PLUGIN_LABEL, MIG_LABEL = "nvidia.com/device-plugin.config", "nvidia.com/mig.config"
RUNS_PLUGIN_LABEL = "nvidia.com/gpu.deploy.device-plugin"
PATCH = "kubectl patch clusterpolicies.nvidia.com/cluster-policy --type merge -p"


@dataclass(frozen=True)
class Group:
    """`nodes` has the GPUs of each node, by name."""

    id: int
    setup: Setup
    nodes: Mapping[str, int]
    uses_dra: bool = False

    @property
    def config_name(self) -> str:
        """A name that changes with the setup, since NVIDIA's managers act only when a label changes."""
        return f"gpuplan-{self.id}-{zlib.crc32(str(self.setup).encode()):08x}"


@dataclass(frozen=True)
class File:
    name: str
    title: str
    text: str


def files_for(groups: Sequence[Group]) -> list[File]:
    """Make the files for all of a cluster's groups: the GPU Operator reads one ConfigMap of each kind."""
    files = [File("device-plugin.yaml", "Kubernetes: the device plugin", _plugin_map(groups))]
    if any(group.setup.mode.has_layout for group in groups):
        files.append(File("mig-parted.yaml", "Kubernetes: MIG", _mig_map(groups)))
    return [
        *files,
        File("label-nodes.sh", "Kubernetes: the nodes' labels", "\n".join([*_labelling(groups), ""])),
        File("slurm.txt", "Slurm", "\n".join([*_slurm(groups), ""])),
    ]


class _Dumper(yaml.SafeDumper):
    """Writes the files inside a ConfigMap as blocks that people can read."""


_Dumper.add_representer(
    str,
    lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else ""),
)


def _config_map(name: str, files: Mapping[str, Any], policy: str) -> str:
    manifest = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": name, "namespace": NAMESPACE},
        "data": {key: yaml.safe_dump(content, sort_keys=False) for key, content in files.items()},
    }
    advice = "# Apply it with `kubectl apply -f FILE`, and tell the GPU Operator once:"
    return f"{advice}\n# {PATCH} '{policy}'\n" + yaml.dump(manifest, Dumper=_Dumper, sort_keys=False)


def _plugin_map(groups: Sequence[Group]) -> str:
    configs = {WHOLE: {"version": "v1", "flags": {"migStrategy": "none"}}}
    configs |= {group.config_name: _plugin_config(group.setup) for group in groups if not group.uses_dra}
    policy = f'{{"spec":{{"devicePlugin":{{"config":{{"name":"{PLUGIN_MAP}","default":"{WHOLE}"}}}}}}}}'
    return _config_map(PLUGIN_MAP, configs, policy)


def _plugin_config(setup: Setup) -> dict[str, Any]:
    strategy = "mixed" if setup.mode.has_layout else "none"
    config: dict[str, Any] = {"version": "v1", "flags": {"migStrategy": strategy}}
    if setup.mode.has_replicas:
        names = map(device_resource, setup.layout or [""])
        resources = [{"name": name, "replicas": setup.replicas} for name in names]
        # A second replica would buy a job no more compute.
        sharing = {"renameByDefault": True, "failRequestsGreaterThanOne": True, "resources": resources}
        config["sharing"] = {"mps" if setup.mode == Mode.MPS else "timeSlicing": sharing}
    return config


def _mig_map(groups: Sequence[Group]) -> str:
    configs: dict[str, Any] = {NO_MIG: [{"devices": "all", "mig-enabled": False}]}
    configs |= {
        group.config_name: [{"devices": "all", "mig-enabled": True, "mig-devices": dict(group.setup.layout)}]
        for group in groups
        if group.setup.mode.has_layout
    }
    policy = f'{{"spec":{{"mig":{{"strategy":"mixed"}},"migManager":{{"config":{{"name":"{MIG_MAP}"}}}}}}}}'
    return _config_map(MIG_MAP, {"config.yaml": {"version": "v1", "mig-configs": configs}}, policy)


def _labelling(groups: Sequence[Group]) -> Iterator[str]:
    yield "#!/bin/sh"
    yield "# Drain the nodes first: changing MIG ends what runs on their GPUs. To give a node back:"
    yield (
        f"# kubectl label --overwrite node/NAME {GROUP_LABEL}- {PLUGIN_LABEL}- "
        f"{MIG_LABEL}={NO_MIG} {RUNS_PLUGIN_LABEL}=true"
    )
    yield "set -e"
    for group in (group for group in groups if group.nodes):
        labels = [
            f"{GROUP_LABEL}={group.id}",
            f"{PLUGIN_LABEL}-" if group.uses_dra else f"{PLUGIN_LABEL}={group.config_name}",
            f"{MIG_LABEL}={group.config_name if group.setup.mode.has_layout else NO_MIG}",
            # The plugin and the DRA driver would both hand out the same instance.
            f"{RUNS_PLUGIN_LABEL}={'false' if group.uses_dra else 'true'}",
        ]
        nodes = [shlex.quote(f"node/{name}") for name in group.nodes]
        yield f"\n# {group.setup}"
        yield " \\\n  ".join(["kubectl label --overwrite", *nodes, *labels])


def _slurm(groups: Sequence[Group]) -> Iterator[str]:
    yield "# Merge these into slurm.conf, and describe the same devices in gres.conf."
    yield "# Make MIG instances first: nvidia-mig-parted takes the config.yaml in mig-parted.yaml."
    yield "GresTypes=gpu,mps,shard"
    for group in groups:
        yield f"\n# {group.setup}"
        for name, gpus in group.nodes.items():
            host, gres = re.sub(r"[^A-Za-z0-9_.-]", "_", name), ",".join(_gres(group.setup, gpus))
            yield f"NodeName={host} Features={slurm_feature(group.id)} Gres={gres}"


def _gres(setup: Setup, gpus: int) -> Iterator[str]:
    devices = {f":{profile}": number * gpus for profile, number in setup.layout.items()} or {"": gpus}
    yield from (f"gpu{kind}:{number}" for kind, number in devices.items())
    if setup.mode == Mode.MPS:
        yield f"mps:{gpus * MPS_PER_GPU}"
    elif setup.mode.has_replicas:
        yield from (f"shard{kind}:{number * setup.replicas}" for kind, number in devices.items())
