name: gpu

on:
  workflow_dispatch:
    inputs:
      tier:
        description: The default build, an older tier built for the runner's GPU, or the portable tier
        type: choice
        options: [default, sm70, sm75, sm80, portable]
      torch:
        description: The torch to install (torch==2.10.0 on a V100)
        default: torch

permissions:
  contents: read

jobs:
  test:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    env:
      CUDA_HOME: ${{ github.workspace }}/.cuda
      EX_KERNELS_CUDA: "1"
      EX_KERNELS_TEST_TIER: ${{ startsWith(inputs.tier, 'sm') && inputs.tier || '' }}
      EX_KERNELS_TIER: ${{ inputs.tier == 'portable' && 'portable' || '' }}
      TORCH: ${{ inputs.torch }}
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
      - run: bash scripts/get_cuda12.sh
      - run: python3 -m venv .venv && .venv/bin/pip install "$TORCH"
      - name: Without a GPU the tests would skip, not fail
        run: .venv/bin/python -c "import torch; print(torch.cuda.get_device_name())"
      - run: bash scripts/install.sh
      - run: bash scripts/test.sh -q
