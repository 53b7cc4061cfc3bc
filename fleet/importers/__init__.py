"""Importers for the own fleet, price lists and exchange rates."""
