"""MIG's rules, what may be set aside, and the advice on how much."""

import pytest
import yaml
from django.core.exceptions import ValidationError

from fleet.models import GpuType, Node, SharedNodes
from fleet.services.sharing import shared_nodes_save
from fleet.sharing import mig
from fleet.sharing.advice import Demand, Need, advise
from fleet.sharing.configuration import Group, files_for
from fleet.sharing.setups import Setup
from fleet.sharing.slices import Impossible, Mode, Size

DAY = 86_400
SEVENTHS = {"1g.10gb": 7}


@pytest.mark.parametrize(
    ("name", "memory_gb", "smallest", "most"),
    [
        ("A100 40GB", 40, "1g.5gb", 7),
        ("H100 PCIe", 80, "1g.10gb", 7),
        ("H100 NVL", 94, "1g.12gb", 7),
        ("H200", 141, "1g.18gb", 7),
        ("B200", 192, "1g.23gb", 7),
        ("A30", 24, "1g.6gb", 4),
        ("GH200", 96, "1g.12gb", 7),
        ("GH200 144GB", 144, "1g.18gb", 7),
        ("GB200", 186, "1g.23gb", 7),
        ("GB200", 189, "1g.24gb", 7),
        ("GB200", 192, "1g.23gb", 7),
        ("B300", 288, "1g.34gb", 7),
        ("GB300", 288, "1g.35gb", 7),
        ("RTX PRO 6000 Blackwell Server Edition", 96, "1g.24gb", 4),
        ("RTX PRO 5000", 48, "1g.24gb", 2),
        ("RTX PRO 4500", 32, "1g.16gb", 2),
    ],
)
def test_a_type_has_its_own_profiles(name, memory_gb, smallest, most):
    first = mig.profiles_for(name, memory_gb)[0]
    assert (first.name, first.per_gpu, first.is_isolated) == (smallest, most, True)


@pytest.mark.parametrize("memory_gb", [186, 189, 192])
def test_a_gb200_takes_either_set_of_names_but_no_mix(memory_gb):
    for layout in ({"1g.23gb": 2, "2g.47gb": 1, "3g.93gb": 1}, {"1g.24gb": 2, "2g.47gb": 1, "3g.95gb": 1}):
        mig.check_layout("GB200", memory_gb, layout)
        assert {
            kind.name: kind.per_gpu for kind in Setup(Mode.MIG, layout).kinds("GB200", memory_gb)
        } == layout
    with pytest.raises(Impossible, match="no profile"):
        mig.check_layout("GB200", memory_gb, {"1g.23gb": 1, "3g.95gb": 1})


def test_older_cards_and_newer_ones_without_mig_have_no_profiles():
    cards = [("V100 32GB", 32), ("A10G 24GB", 24), ("L40S 48GB", 48), ("RTX A1000", 80), ("H100", None)]
    assert [mig.profiles_for(*card) for card in cards] == [[]] * 5


def test_the_smallest_profile_holds_both_memory_and_compute_and_is_not_the_whole_gpu():
    found = [mig.smallest_profile("H100", 80, *size) for size in [(9, 0.12), (11, 0.1), (9, 0.2), (41, 0.1)]]
    assert [kind and kind.name for kind in found] == ["1g.10gb", "1g.20gb", "2g.20gb", None]


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ("8 x 1g.10gb", "at most 7 instances"),
        ("1g.5gb", "no profile 1g.5gb"),
        ("2 x 4g.40gb", "8 compute slices"),
        ("2 x 3g.40gb + 1g.10gb", "9 memory slices"),
        ("half of it", "not a profile"),
        ("", "needs a layout"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused_with_its_reason(layout, reason):
    with pytest.raises(Impossible, match=reason):
        mig.check_layout("H100", 80, mig.layout_from(layout))


def test_the_slices_of_any_gpu_never_add_up_to_more_than_it():
    layouts = mig.full_layouts("H100", 80)
    assert {"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1} in layouts
    setups = [Setup(mode, {}, n) for mode in (Mode.MPS, Mode.TIME_SLICING) for n in range(2, 49)]
    for layout in layouts:
        mig.check_layout("H100", 80, mig.layout_from(mig.layout_text(layout)))
        setups += [Setup(Mode.MIG, layout), Setup(Mode.MIG_TIME_SLICING, layout, 3)]
    for setup in setups:
        kinds = setup.kinds("H100", 80)
        assert sum(kind.gpu_fraction * kind.per_gpu for kind in kinds) <= 1
        assert sum(kind.compute * kind.per_gpu for kind in kinds) <= 1 + 1e-9
        assert {kind.is_isolated for kind in kinds} == {setup.mode == Mode.MIG}


def test_impossible_groups_are_refused_with_their_reasons(company):
    GpuType.objects.create(name="V100", memory_gb=32, speed=0.4)
    old, amd = (company.add_pool(company.north, name, 8) for name in ("V100", "MI300X"))
    rented, mps = company.cloud.pools.first(), {"mode": "mps", "replicas": 2, "across_teams": True}
    for fields, reason in [
        ({"pool": old, "layout": SEVENTHS}, "V100 has no MIG"),
        ({"pool": amd, **mps}, "does not run MI300X"),
        ({"pool": rented, "layout": SEVENTHS}, "own pool"),
        ({"layout": ["1g.10gb"]}, "number of instances"),
        ({"layout": SEVENTHS, "replicas": 2}, "holds one job"),
        ({"layout": SEVENTHS, "slowdown": 0.5}, "slowdown"),
        ({**mps, "layout": SEVENTHS}, "MPS on MIG"),
        ({**mps, "replicas": 1}, "at least 2"),
        ({**mps, "across_teams": False}, "does not isolate"),
        ({**mps, "team": company.vision}, "for one team"),
        ({**mps, "uses_dra": True}, "only with plain MIG"),
    ]:
        with pytest.raises(ValidationError, match=reason):
            shared_nodes_save(SharedNodes(**{"pool": company.pool, **fields}), num_nodes=1, by=None)
    assert not SharedNodes.objects.exists()


def test_a_node_is_in_one_group_and_a_group_keeps_its_nodes_when_it_grows(company):
    def save(group=None, **arguments):
        group = group or SharedNodes(pool=company.pool, layout=SEVENTHS)
        return shared_nodes_save(group, by=None, **arguments)

    nodes = list(Node.objects.all())
    first, second = save(num_nodes=2), save(num_nodes=1)
    assert list(save(first, num_nodes=3).nodes.all()) == [nodes[-4], *nodes[-2:]]
    assert list(save(first, num_nodes=1).nodes.all()) == nodes[-1:]
    with pytest.raises(ValidationError, match="already set aside"):
        save(second, nodes=nodes[-1:])
    with pytest.raises(ValidationError, match="only 14 nodes"):
        save(num_nodes=15)
    with pytest.raises(ValidationError, match="how many"):
        save()


def advice_for(*batches, gpu=("H100", 80)):
    needs = [Need(start, end, size, 1) for number, start, end, size in batches for _ in range(number)]
    return advise(Demand(needs, DAY), *gpu, [8] * 16)


def test_advice_follows_how_many_jobs_run_at_once_and_not_their_total():
    small = Size(9, 0.12, needs_isolation=True)
    (steady,) = advice_for((100, 0, DAY, small))
    assert (steady.setup.layout, steady.num_nodes, steady.gpus_freed, steady.served) == (SEVENTHS, 2, 84, 1)
    assert advice_for((2400, 0, DAY // 24, small)) == []


def test_advice_mixes_profiles_and_leaves_out_what_fits_no_slice():
    sizes = {32: Size(10, 0.1, True), 8: Size(40, 0.4, True), 10: Size(70, 0.2, True)}
    (best,) = advice_for(*((number, 0, DAY, size) for number, size in sizes.items()))
    assert (best.setup.layout, best.num_nodes) == ({"1g.10gb": 4, "3g.40gb": 1}, 1)
    assert (best.gpus_freed, best.gpus_freed_at_peak, best.served) == (32, 32, 0.8)


def test_a_type_without_mig_gets_mps_for_one_team_and_never_for_isolated_jobs():
    (best,) = advice_for((29, 0, DAY, Size(4, 0.25)), gpu=("T4", 16))
    assert (best.setup.mode, best.setup.replicas, best.team_id, best.gpus_freed) == (Mode.MPS, 4, 1, 21)
    assert advice_for((29, 0, DAY, Size(4, 0.25, needs_isolation=True)), gpu=("T4", 16)) == []


def test_the_files_agree_with_each_other_and_keep_node_names_as_data():
    inside = Group(1, Setup(Mode.MIG_TIME_SLICING, SEVENTHS, 2), {"a; reboot": 8})
    mps = Group(2, Setup(Mode.MPS, {}, 4), {"b": 4})
    files = {file.name: file.text for file in files_for([inside, mps])}
    plugin, parted = (
        yaml.safe_load(files[name])["data"] for name in ("device-plugin.yaml", "mig-parted.yaml")
    )
    sliced = yaml.safe_load(plugin[inside.config_name])
    assert sliced["flags"] == {"migStrategy": "mixed"}
    assert sliced["sharing"]["timeSlicing"]["resources"] == [
        {"name": "nvidia.com/mig-1g.10gb", "replicas": 2}
    ]
    assert yaml.safe_load(plugin[mps.config_name])["sharing"]["mps"]["renameByDefault"]
    (devices,) = yaml.safe_load(parted["config.yaml"])["mig-configs"][inside.config_name]
    assert devices == {"devices": "all", "mig-enabled": True, "mig-devices": SEVENTHS}
    for label in ("'node/a; reboot'", f"mig.config={inside.config_name}", f"plugin.config={mps.config_name}"):
        assert label in files["label-nodes.sh"]
    assert "Gres=gpu:1g.10gb:56,shard:1g.10gb:112" in files["slurm.txt"]
    assert "NodeName=b Features=gpuplan_shared_2 Gres=gpu:4,mps:400" in files["slurm.txt"]
