"""Cards under the names and sizes that schedulers and clouds give them. The rows are invented."""

from core.imports.report import Report
from fleet.importers.names import GpuNames
from fleet.models import GpuAlias, GpuType

SPELLINGS = {
    "H100": "H100_NVLINK_80GB gd-8xh100ib-i128 gpu_8x_h100_sxm5 gpu-h100-sxm BM.GPU.H100.8 h100sxm HGX-H100 "
    "nvidia-h100-mega-80gb h100-80gb-sxm-ib.8x gpu-h100x8-640gb nvidia_h100_80gb_hbm3 h100_80 H100-SXM5-80GB",
    "H100 PCIe": "H100_PCIE NVIDIA-H100-PCIe h100pcie H100_PCIE_80GB",
    "H100 NVL": "NVIDIA-H100-NVL h100nvl h100_nvl_94gb",
    "A100": "A100_PCIE A100_NVLINK A100_NVLINK_80GB A100_PCIE_80GB gd-8xa100-i128 a10080gb a100-80g a100_80",
    "A100 40GB": "A100_PCIE_40GB A100_NVLINK_40GB a100_40 a100-sxm-40 nvidia_a100-pcie-40gb a100_40g",
    "H200": "gd-8xh200ib-i128 nvidia-h200-141gb H200_NVLINK_141GB",
    "H200 NVL": "NVIDIA-H200-NVL H200_PCIE",
    "B200": "b200-8x B200_NVLINK_180GB NVIDIA-HGX-B200",
    "GB200": "gb200-4x GB200_NVL72 NVIDIA-GB200",
    "GH200": "NVIDIA-GH200-480GB gd-1xgh200 nvidia_gh200_120gb",
    "V100": "Tesla_V100_NVLINK Tesla-V100-PCIE",
    "L40S": "gd-8xl40s-i128 L40S_PCIE",
    "MI300X": "AMD_Instinct_MI300X_OAM",
}
CATALOG = "InstanceType,AcceleratorName,AcceleratorCount,GpuInfo,Price,SpotPrice,Region"


def resolved(name, memory_gb=None):
    return GpuNames(Report("")).gpu_type(name, memory_gb)


def test_boards_links_and_instance_names_resolve_to_the_card(db):
    wanted = {name: card for card, names in SPELLINGS.items() for name in names.split()}
    assert {name: resolved(name).name for name in wanted} == wanted
    assert [resolved(name).memory_gb for name in ("GH200 480GB", "GH200 144G HBM3e", "l4")] == [96, 144, 24]


def test_slices_and_other_cards_are_not_taken_for_a_known_one(db):
    names = ("A100-SXM4-40GB-MIG-1g.5gb", "GRID A100-4C", "RTX A1000", "A1000", "H100 Ultra", "a100_3g.20gb")
    names += ("a100_10gb", "h100_20", "a100_3g")
    assert [resolved(name).pk for name in names] == [None] * len(names)


def test_a_size_is_believed_only_if_such_a_card_exists(db):
    stated = [("H100", 256), ("H100", 640), ("H100", 81), ("H100", 94), ("A100_PCIE", 41), ("A100-40GB", 512)]
    stated += [("H100 512GB", None), ("H200", 80)]
    names = ["H100", "H100", "H100", "H100 94GB", "A100 40GB", "A100 40GB", "H100", "H200"]
    assert [resolved(*each).name for each in stated] == names
    assert resolved("X900", 256).memory_gb == 256
    GpuNames(report := Report("")).gpu_type("H100", 256)
    assert list(report.notes) == ["No H100 has 256 GB, so that figure is not used."]


def test_a_spelling_with_a_speed_or_an_alias_stays_what_it_is(db):
    GpuType.objects.create(name="A100 Nvlink", memory_gb=80, speed=1.1)
    GpuAlias.objects.create(alias="H100 NVLink", gpu_name="H200")
    assert [resolved(name).name for name in ("A100_NVLINK_80GB", "nvidia-h100-nvlink")] == [
        "A100 Nvlink",
        "H200",
    ]


def test_a_quote_for_several_cards_or_part_of_one_is_no_price_of_one(take):
    rows = "New,a,gd-8xh100ib-i128,,16,instance\nNew,b,H100,20,0.5,gpu"
    report = take("quotes", f"provider,location,gpu_type,memory_gb,rate,per\n{rows}", currency="EUR")
    assert [(row["instance_gpus"], float(row["price_per_gpu_hour"])) for row in report["records"]] == [
        (8, 2),
        (1, 0.5),
    ]
    assert any("part of a GPU" in note for note in report["notes"])


def offer(instance, name, gpus, size, total, price="2"):
    info = f"{{'Gpus': [{{'MemoryInfo': {{'SizeInMiB': {size}}}}}], 'TotalGpuMemoryInMiB': {total}}}"
    return f'{instance},{name},{gpus},"{info}",{price},,west'


def test_a_catalog_may_give_the_machines_memory_for_a_cards_and_the_reverse(take):
    rows = [
        offer("2x-A100_SXM4-32-65536", "A100", 2, 163840, 163840),
        offer("4x-A100_PCIE-32-65536", "A100", 4, 163840, 163840),
        offer("gpu_2x_a100", "A100", 2, 40960, 40960),
        offer("p4de.24xlarge", "A100-80GB", 8, 81920, 655360),
        offer("gpu_2x_h100", "H100", 2, 81920, 81920),
        offer("8x-H200-32-65536", "H200", 8, 1150168, 1150168),
        offer("1x-RTX_3060-32-65536", "RTX3060", 1, 12288, 12288),
        offer("4x-RTX_3060-32-65536", "RTX3060", 4, 49152, 49152),
    ]
    records = take("quotes", "\n".join([CATALOG, *rows]), provider="Sky")["records"]
    names = ["A100", "A100 40GB", "A100 40GB", "A100", "H100", "H200", "RTX3060", "RTX3060"]
    assert [record["gpu_type"] for record in records] == names


def test_impossible_rows_of_a_catalog_are_skipped_and_listed_but_not_those_of_our_sheet(take):
    faults = [(0, "2"), (-1, "2"), ("", "2"), ("nan", "2"), (8, "-1"), (8, "inf"), (10**9, "2")]
    rows = [offer(f"i{at}", "H100", gpus, 81920, 1, price) for at, (gpus, price) in enumerate(faults)]
    report = take("quotes", "\n".join([CATALOG, *rows, offer("ok", "H100", 8, 81920, 1)]), provider="Sky")
    assert (report["applied"], [record["product"] for record in report["records"]]) == (True, ["ok"])
    assert sorted(each["row"] for each in report["skipped"]) == list(range(2, 9))
    assert "No row can be used" in take("quotes", "\n".join([CATALOG, *rows[:2]]))["errors"][0]["message"]
    assert take("quotes", "provider,gpu_type,price\nNew,H100,-1 €\nNew,H200,1 €")["errors"]
