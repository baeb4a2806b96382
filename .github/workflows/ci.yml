name: CI

on:
  push:
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      # As for a user, python3 is the latest Python, and uv provides the one in .python-version.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - run: .ci/run
        env:
          # The runner's chromedriver is for this build of Chromium, and Ubuntu lets no other start its sandbox.
          SC_POISSON_BROWSER: google-chrome
