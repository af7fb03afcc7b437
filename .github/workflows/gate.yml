# The suite gates its own models and configs.
name: gate

on:
  pull_request:
  merge_group:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  # A new push cancels its pull request's run. Other runs share no group: a third would cancel the one that waits.
  group: gate-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the merge base must be in the clone

      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      - name: Install
        run: make setup

      - name: Restore the store
        id: restore
        uses: actions/cache/restore@v4
        with:
          path: mlruns
          key: gate-store-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: gate-store-

      - name: Gate the pull request against its merge base
        if: github.event_name != 'push'
        env:
          QUEUE_TARGET: ${{ github.event.merge_group.base_ref }}
        run: |
          # In a merge queue too it is the branch that counts: an entry ahead of this one may have failed.
          base=$(git merge-base HEAD "origin/${GITHUB_BASE_REF:-${QUEUE_TARGET#refs/heads/}}")
          .venv/bin/suite gate matrix=smoke baseline.dir=baselines against="$base" out=outputs/gate

      - name: Gate main against what it was, and promote it
        if: github.event_name == 'push'
        env:
          BEFORE: ${{ github.event.before }}
        run: |
          # A first push, or a forced one, has no earlier commit.
          base=$(git rev-parse --verify --quiet "$BEFORE^{commit}" || echo null)
          .venv/bin/suite gate matrix=smoke baseline.dir=baselines baseline.missing=ignore against="$base" out=outputs/gate
          run=$(python -c 'import json; print(json.load(open("outputs/gate/verdict.json"))["run_id"])')
          git config user.name "$GITHUB_ACTOR"
          .venv/bin/suite baseline promote "$run" --reason "merged as $GITHUB_SHA"

      - name: Check that the store opens
        id: store
        if: ${{ !cancelled() && github.event_name == 'push' && steps.restore.outcome == 'success' }}
        run: .venv/bin/suite baseline list > /dev/null

      - name: Save the store
        if: ${{ !cancelled() && steps.store.outcome == 'success' }}
        uses: actions/cache/save@v4
        with:
          path: mlruns
          key: gate-store-${{ github.run_id }}-${{ github.run_attempt }}

      - name: Publish the summary
        if: ${{ !cancelled() && hashFiles('outputs/gate/report.md') != '' }}
        run: cat outputs/gate/report.md >> "$GITHUB_STEP_SUMMARY"

      - name: Publish the reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: gate-reports
          path: |
            outputs/gate/junit.xml
            outputs/gate/report.html
            outputs/gate/verdict.json
