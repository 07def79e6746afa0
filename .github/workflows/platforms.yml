# The tests on real Windows and macOS. This has never been run: see docs/platforms.md.
name: platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    env:
      MPNB_TEST_METHODS: default
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python run.py demo
      - run: python run.py test
      - name: Benchmark, whose goals do not fail the job
        run: python run.py bench --only spares pool tiny overhead
        continue-on-error: true
