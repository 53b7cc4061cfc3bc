"""sinfo and scontrol in their many layouts. The nodes are invented."""

import json

import pytest

from core.imports.errors import Unreadable
from core.imports.unpacking import UnpackedFile
from fleet.importers.slurm_nodes import slurm_sheet

G = "gpu:h100:8(S:0,1)"
USED = "gpu:h100:2(IDX:0,3)"
TWO_NODES = [
    f"n01 {G}\nn02 {G}\nc01 (null)",
    f"n01,{G}\nn02,{G}\nc01,(null)",
    f"n01, {G}\nn02, {G}",
    f'"n01","{G}"\n"n02","{G}"',
    f"n01;{G}\nn02;{G}",
    f"n01|{G}|idle\nn02|{G}|mixed",
    f"n01\t{G}\r\nn02\t{G}\r\n",
    f"{G} n[01-02]",
    f"{G},n[01,02]",
    f"n01,n02 {G},shard:h100:64(S:0,1),tmp:844G",
    f"n01,tmp:844G,{G},{USED},mix\nn02,tmp:844G,{G},gpu:h100:0(IDX:N/A),idle",
    "n01,gpu:h100:8,gpu:h100:2\nn02,gpu:h100:8,gpu:0",
    f"n01 {USED} {G}\nn02 {USED} {G}",
    "n[01-02] gpu:h100:4(S:0),gpu:h100:4(S:1)",
    "n[01-02] gpu:h100:no_consume:8",
    f"gpu* n01 {G}\ngpu* n02 {G}\nlong n01 {G}",
    f"h100 n01 {G}\nh100 n02 {G}",
    f"p1 n01 {G}\np1 n02 {G}",
    f"gpu-h100,n01,64,{G}\ngpu-h100,n02,64,{G}",
    f"batch up 2-00:00:00 2 idle {G} n[01-02]\nempty up infinite 0 n/a (null)",
    f"2 n[01-02] 64 515000 x86_64,ib {G}",
    f"1 {G} drain Not responding n01\n1 {G} idle none n02",
    f"NODELIST,GRES\nn01,n02,{G}\nc01,(null)",
    f"PARTITION,NODES,NODELIST,GRES\nmain*,2,n[01,02],{G}",
    f"NODELIST,AVAIL_FEATURES,GRES,STATE\nn01,ib,icelake2,{G},idle\nn02,(null),{G},idle",
    f"AVAIL_FEATURES,NODELIST,GRES\nib,icelake2,n01,{G}\nib,n02,{G}",
    f"GRES,GRES_USED,HOSTNAMES\n{G},{USED},n01\n{G},{USED},n02",
    "NODELIST GRES_USED GRES\nn01 gpu:h100:2 gpu:h100:8\nn02 gpu:0 gpu:h100:8",
    f"REASON NODELIST GRES\nNot responding n01 {G}\nnone n02 {G}",
    f"AVAIL|CPUS|GRES|REASON|HOSTNAMES|NODELIST \nup|64|{G}|bad fan|n01|n01 \nup|64|{G}||n02|n02 ",
    f"$ sinfo -M all\nFri Mar 06 10:00:00 2026\nCLUSTER: a\nPARTITION NODELIST GRES\nx n[01-02] {G}",
    "NODELIST AVAIL_FEATURES GRES\nn[01-02] ib,h100 gpu:8",
    json.dumps({"nodes": [{"name": name, "gres": G, "features": ["ib"]} for name in ("n01", "n02")]}),
    json.dumps({"sinfo": [{"nodes": {"nodes": ["n01", "n02"]}, "gres": {"total": G, "used": USED}}] * 2}),
    pytest.param("".join(f"c{n:<39}{'(null)':200}\n" for n in range(300)) + f"n[01-02] {G}", id="CPUs first"),
]


@pytest.fixture
def read(tmp_path):
    def read(text):
        (path := tmp_path / "nodes").write_text(text)
        header, *rows = (cells for _, cells in slurm_sheet(UnpackedFile("nodes", path))[1].rows())
        return [record for row in rows if (record := dict(zip(header, row, strict=True)))["gpus"]]

    return read


@pytest.mark.parametrize("text", TWO_NODES)
def test_each_layout_gives_the_same_nodes(read, text):
    found = [(record["node"], record["gpu_type"], record["gpus"]) for record in read(text)]
    assert found == [("n01", "h100", 8), ("n02", "h100", 8)]


@pytest.mark.parametrize(
    "names", [["zeus", "apollo"], ["a100-01", "a100-02"], ["a099", "a100", "a101"], ["gpu1"]]
)
def test_nodes_may_be_called_like_a_card_or_a_partition(read, names):
    assert [record["node"] for record in read("".join(f"{name} {G}\n" for name in names))] == names


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"40 (null)\n6 {G}", "names no nodes"),
        (f"6,{G}", "names no nodes"),
        (G, "names no nodes"),
        (f"gpu* 6 {G}\nlong 6 {G}", "names no nodes"),
        (f"gpu {G}\ndebug {G}", "names no nodes"),
        (f"h100 {G}\ngpu-a100 gpu:a100:4", "names no nodes"),
        (f"alpha {G}\nalpha gpu:a100:4", "names no nodes"),
        (f"alpha 6 {G}\nbeta 2 {G}", "names no nodes"),
        (f"alpha up {G}\nbeta up {G}", "names no nodes"),
        (f"gpu 1/5/0/6 {G}", "names no nodes"),
        (f"p1 n01 {G}", "which column"),
        (f"n[01-02],big1,{G}", "which column"),
        (f"PARTITION NODES GRES\np1 6 {G}", "no column of node names"),
        (
            "PARTITION AVAIL TIMELIMIT NODES STATE NODELIST\ngpu up infinite 2 idle n[1-2]",
            "no column of GRES",
        ),
        (f"GRES_USED NODELIST\n{USED} n01", "no column of GRES"),
        (f"n01 {USED}", "in use"),
        ("n01 gpu:nvidia_h100_80gb", "cut off"),
        ("n01 gpu:a100:2,gpu:tesla", "cut off"),
        ("n01 gpu:a100:2(S:0-1),gp", "cut off"),
        (f"NODELIST GRES\nn[01-04,07,09,11-13, {G}", "cut off"),
        (f"n01 {G}\na-long-host-name-001{G}", "cut off"),
    ],
)
def test_what_gives_no_certain_nodes_is_refused_with_the_right_command(read, text, cause):
    with pytest.raises(Unreadable, match=f"{cause}.*sinfo -N -O NodeHost:40,Gres:200"):
        read(text)


def test_several_types_numeric_types_and_slices(read):
    found = read("n1,gpu:3090:3,gpu:a100:1,gpu:a100_1g.5gb:7,gpu:a100_20gb:2")
    assert [(each["node"], each["gpus"], bool(each["skip"])) for each in found] == [
        ("n1/3090", 3, False),
        ("n1/a100", 1, False),
        ("n1/a100_1g.5gb", 7, True),
        ("n1/a100_20gb", 2, True),
    ]


@pytest.mark.parametrize(
    ("gres", "features", "host_mb", "memory_gb"),
    [
        ("h100", "genoa,256GB,ib", 257000, None),
        ("h100", "96gb", 95000, None),
        ("a100", "256gb,40gb", 257000, 40),
        ("a100", "512G,a100-40g", 515000, 40),
        ("a100", "gpu_mem:40GB", 515000, 40),
        ("a100", "eth40g,ib-40gb", 515000, None),
        ("a100_80gb", "40gb", 515000, None),
        ("v100", "192gb,vram32g", 190000, 32),
        ("x900", "128gb,24gb", 120000, 24),
        ("x900", "mem128gb", 1, None),
    ],
)
def test_a_feature_gives_the_cards_memory_and_not_the_hosts(read, gres, features, host_mb, memory_gb):
    scontrol = f"NodeName=n1\n AvailableFeatures={features}\n Gres=gpu:{gres}:4\n RealMemory={host_mb}"
    sinfo = f"NODELIST MEMORY AVAIL_FEATURES GRES\nn1 {host_mb} {features} gpu:{gres}:4"
    assert [read(text)[0]["memory_gb"] for text in (scontrol, sinfo)] == [memory_gb] * 2
