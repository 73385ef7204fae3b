name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  readme:
    name: The README's commands on ${{ matrix.os }}
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # On Windows these run at an ordinary prompt, with the runner's own MSVC.
      - name: Run the example
        run: python dev.py run examples/train.cpp
      - name: Run the tests
        run: python dev.py test
        env:
          # The runners lack Debian's packages. Without CI set, the tests that need one are skipped.
          CI: ""
