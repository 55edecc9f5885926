# The dependencies from conda-forge. `make env` adds the lines marked "#gpu" where it finds an NVIDIA driver.
# `make test-lowest` tries the lower bounds, here and in setup.cfg, whose other packages come from pip.
name: guided-atss
channels:
  - conda-forge
dependencies:
  - python=3.12  # conda-forge has Detectron2 for no later one with this PyTorch
  - detectron2=0.6
  - pytorch=2.10
  - torchvision=0.25
#gpu  - pytorch-gpu=2.10
#gpu  - triton=3.6
#gpu  - cuda-cudart-dev
  - gxx>=13.1  # for Triton, torch.compile and the tests' pretend GPU
  - py-opencv >=4.12 headless*
  - defusedxml>=0.7.1
  - matplotlib-base>=3.9.1
  - numpy>=2.0.2
  - omegaconf>=2.3
  - pillow>=11.1
  - pyyaml>=6.0.1
  - rich>=13.7
  - tensorboard>=2.18
  - tifffile>=2024.7.24
  - timm>=1.0.25
  - onnx>=1.19.1
  - onnxruntime>=1.22.2
  - onnxscript>=0.5.6
  - pip>=24
  - setuptools>=75.1
  # Development
  - flask>=3.0
  - hypothesis>=6.113
  - mypy>=1.20
  - pytest>=8
  - pytest-xdist>=3.8
  - ruff>=0.16.9
