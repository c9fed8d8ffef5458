# Save as .github/workflows/audit.yml, with ganaudit as a submodule at tools/ganaudit.
name: Audit
on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: write # for the ledger

concurrency: ganaudit-${{ github.ref }} # serializes writes to the ledger

jobs:
  audit:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with: { submodules: true, lfs: true }
      - uses: ./tools/ganaudit
        with:
          checkpoints: runs
