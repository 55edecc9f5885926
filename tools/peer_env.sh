#!/usr/bin/env bash
# Creates the environment in which tools/record_*.py run: MMDetection 3.3.0 on a CPU. See docs/exactness.md.
set -euo pipefail
prefix=${1:?give the folder to install into}

micromamba create --yes --prefix "$prefix" --channel conda-forge \
    mmdet=3.3.0 'mmcv=2.2.0=cpu_py312*' mmengine torchvision 'setuptools<80'

# Only MMCV 2.2.0 is built for a recent PyTorch. MMDetection works with it, but its version check stops just short.
sed -i.bak '/^mmcv_maximum_version/s/2\.2\.0/2.3.0/' "$prefix/lib/python3.12/site-packages/mmdet/__init__.py"
"$prefix/bin/python" -c 'import mmcv.ops, mmdet.models'
