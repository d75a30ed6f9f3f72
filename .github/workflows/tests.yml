name: tests
on: [push, pull_request]
permissions:
  contents: read
jobs:
  tox:
    name: ${{ matrix.tox }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { tox: lint, os: ubuntu-latest, python: "3.11" }
          - { tox: type, os: ubuntu-latest, python: "3.11" }
          - { tox: unit, os: ubuntu-latest, python: "3.11" }
          - { tox: oldest, os: ubuntu-latest, python: "3.14" }
          - { tox: e2e, os: ubuntu-latest, python: "3.11" }
          - { tox: installed, os: ubuntu-latest, python: "3.11" }
          - { tox: installed, os: windows-latest, python: "3.11" }
          - { tox: installed, os: macos-latest, python: "3.11" }
    env:
      DARKNET_HARNESS_REQUIRE: container
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install tox
      - run: tox run -e ${{ matrix.tox }}
