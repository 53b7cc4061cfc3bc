"""The invoice formats that gpuplan reads."""

from billing.parsers import aws, azure, focus, gcp, oracle, runpod, sheet
from billing.parsers.base import InvoiceParser

PARSERS: dict[str, type[InvoiceParser]] = {
    parser.format.name: parser
    for parser in (
        sheet.SheetParser,  # First, because column mappings apply to the first format.
        focus.FocusParser,
        aws.AwsParser,
        azure.AzureParser,
        gcp.GcpParser,
        gcp.GcpCostTableParser,
        oracle.OracleParser,
        runpod.RunPodV1Parser,
        runpod.RunPodV2Parser,
        runpod.RunPodVolumeParser,
    )
}
