"""Devices, precision and the fast paths."""
