name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  # Needs a self-hosted runner labelled `gpu`, whose Python has a CUDA build of torch and the libraries to check, and
  # the repository variable GPU_RUNNER set to `true`. Pull requests never reach it: they may hold anyone's code.
  gpu:
    if: vars.GPU_RUNNER == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, gpu]
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Install
        run: |
          python -m venv --system-site-packages "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/python" -m pip install -e '.[dev]'
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Conformance
        # `--device cuda` fails on a runner that has lost its GPU. The timeout leaves FlashInfer time to compile.
        run: >
          attnlib conformance --device cuda --seed 0 --cases 400 --shapes 5 --jobs 4 --timeout 900
          --json reports/conformance.json --junit reports/conformance.xml
      - name: GPU tests
        if: ${{ !cancelled() }}
        run: python -m pytest -m gpu --junitxml reports/tests.xml
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: gpu-reports
          path: reports/
