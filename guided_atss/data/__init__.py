"""Reading, checking and batching data. Nothing is imported here, so that reading a folder does not load PyTorch."""
