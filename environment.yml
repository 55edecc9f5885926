# The one list of dependencies. The solver picks CUDA builds where it finds a GPU.
name: guided-atss
channels:
  - conda-forge
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch>=2.10
  - torchvision
  - py-opencv * headless*
  - av>=14.2
  - tifffile>=2024.7.24
  - timm
  - rich
  - defusedxml
  - tensorboard
  - onnx
  - onnxruntime
  - onnxscript
  - pip
  - setuptools
  # Development
  - hypothesis
  - mypy
  - pytest
  - pytest-xdist
  - ruff
