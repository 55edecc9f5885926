"""To ONNX, and from MMDetection."""
