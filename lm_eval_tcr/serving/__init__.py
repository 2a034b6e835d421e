"""Correction outside our decoder: as adapters, and through a server that holds them."""
