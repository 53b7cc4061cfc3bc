from fleet.importers.hardware import FleetImporter
from fleet.importers.quotes import QuoteImporter
from fleet.importers.rates import RateImporter

__all__ = ["FleetImporter", "QuoteImporter", "RateImporter"]
