# This workflow has never been run, and neither has hutch on macOS or Windows, nor `seatbelt`.
name: conformance

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  conformance:
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.15"]
        target:
          - { os: macos-latest, backend: seatbelt }
          - { os: macos-latest, backend: host }
          - { os: ubuntu-24.04, backend: landlock }
          - { os: ubuntu-24.04, backend: native }
    name: ${{ matrix.target.backend }} on ${{ matrix.target.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.target.os }}
    timeout-minutes: 25
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install . numpy pandas pytest
      - name: Allow user namespaces on the runner
        if: matrix.target.backend == 'native'
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: python -m hutch.testing --backend ${{ matrix.target.backend }}
      - name: Show what Seatbelt denied
        if: failure() && matrix.target.backend == 'seatbelt'
        run: log show --last 25m --style compact --predicate 'sender == "Sandbox"' | tail -n 500

  windows:
    runs-on: windows-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install ".[docker]"
      - run: python -c "import hutch; print(hutch.Sandbox, hutch.Policy(), *hutch.backends())"
      - run: hutch --help
