name: Checks

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # weekly, to meet new releases of the dependencies
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  nox:
    name: ${{ matrix.name }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Default sessions, python: "3.11", arguments: "" }
          - { name: Lowest versions, python: "3.11", arguments: -s lowest }
          - { name: Newest versions, python: "3.13", arguments: -s newest }
    env:
      # The torch session then takes the small CPU build.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install "nox[uv]>=2026.12.24"
      - run: nox -j auto ${{ matrix.arguments }}
