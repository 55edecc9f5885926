"""Whole detectors, as Detectron2 calls them."""
