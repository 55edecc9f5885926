"""ATSS and Guided Anchoring for Detectron2."""
