name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu-and-simulated:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: conformance-cpu-and-simulated
          path: outputs/conformance.*

  # Opt in with the repository variable HARDWARE_RUNNERS, such as ["cuda", "npu", "xpu"].
  # A pull request may hold anyone's code, so it never reaches a self-hosted machine.
  hardware:
    if: vars.HARDWARE_RUNNERS != '' && github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        backend: ${{ fromJSON(vars.HARDWARE_RUNNERS || '["cuda"]') }}
    runs-on: [self-hosted, "${{ matrix.backend }}"]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Install beside the runner's own torch
        run: python3 -m venv --system-site-packages .venv && .venv/bin/pip install .
      - run: >-
          .venv/bin/hwqat backends check ${{ matrix.backend }}
          --json outputs/conformance.json --junit outputs/conformance.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: conformance-${{ matrix.backend }}
          path: outputs/conformance.*
