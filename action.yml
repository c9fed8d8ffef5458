name: ganaudit
description: Audit GAN checkpoints, upload the evidence card, and fail the job unless they pass.

inputs:
  checkpoints:
    description: The checkpoint directory. Other options come from ganaudit.toml.
    required: true
  split:
    description: holdout, or tuning. By default, tuning for pull requests and otherwise holdout.
    default: ${{ startsWith(github.event_name, 'pull_request') && 'tuning' || 'holdout' }}
  lock:
    description: The lock directory, which must exist.
    default: ganaudit.lock
  arguments:
    description: Extra arguments for `ganaudit evaluate`, split at spaces.
    default: ""
  signing-key:
    description: A private key in PEM, from a secret, to sign the card with.
    default: ""
  artifact:
    description: The name of the artifact that holds the card.
    default: ganaudit-card
  python-version:
    description: The Python version to install ganaudit into.
    default: "3.14"

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v5
      with:
        python-version: ${{ inputs.python-version }}

    - name: Install ganaudit
      shell: bash
      run: python -m pip install --quiet "${GITHUB_ACTION_PATH}[sign]"

    # Whoever opens a pull request can restore a cache. So only features are cached, which contain no
    # pixels, and only from jobs on the tuning split, which never read the holdout.
    - name: Restore features
      if: inputs.split == 'tuning' && github.event.repository.private
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/ganaudit-cache-tuning/features
        key: ganaudit-features-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ganaudit-features-

    - name: Fetch the latest ledger
      if: inputs.split != 'tuning'
      shell: bash
      env:
        LOCK: ${{ inputs.lock }}
      run: bash "$GITHUB_ACTION_PATH/ci/ledger.sh" take "$LOCK"

    # The result stays in a temporary directory until its entry is pushed.
    - name: Audit
      id: audit
      shell: bash
      env:
        GANAUDIT_CACHE: ${{ runner.temp }}/ganaudit-cache-${{ inputs.split }}
        CHECKPOINTS: ${{ inputs.checkpoints }}
        SPLIT: ${{ inputs.split }}
        LOCK: ${{ inputs.lock }}
        ARGUMENTS: ${{ inputs.arguments }}
        SIGNING_KEY: ${{ inputs.signing-key }}
      run: |
        read -ra extra_arguments <<< "${ARGUMENTS//$'\n'/ }"
        if [ -n "$SIGNING_KEY" ]; then
          key=$(mktemp)
          trap 'rm -f "$key"' EXIT
          printf '%s\n' "$SIGNING_KEY" > "$key"
          extra_arguments+=(--sign "$key")
        fi
        unset SIGNING_KEY
        pending=$(mktemp -d "$RUNNER_TEMP/ganaudit-pending.XXXXXX")
        echo "pending=$pending" >> "$GITHUB_OUTPUT"
        code=0
        GITHUB_STEP_SUMMARY=$pending/summary ganaudit evaluate "${extra_arguments[@]}" \
          --split "$SPLIT" --lock "$LOCK" --out "$pending/card" -- "$CHECKPOINTS" \
          > "$pending/log" || code=$?
        echo "$code" > "$pending/code"

    # A cancelled job may have spent its trial too.
    - name: Push the ledger
      if: always() && inputs.split != 'tuning' && steps.audit.outcome != 'skipped'
      shell: bash
      env:
        LOCK: ${{ inputs.lock }}
      run: bash "$GITHUB_ACTION_PATH/ci/ledger.sh" push "$LOCK"

    # From here on, each step runs only if all before it succeeded.
    - name: Publish the result
      shell: bash
      env:
        PENDING: ${{ steps.audit.outputs.pending }}
      run: bash "$GITHUB_ACTION_PATH/ci/publish.sh" "$PENDING" ganaudit-card

    - name: Upload the card
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ganaudit-card/card.*

    - name: Save features
      if: inputs.split == 'tuning' && github.event.repository.private
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/ganaudit-cache-tuning/features
        key: ganaudit-features-${{ github.run_id }}-${{ github.run_attempt }}

    - name: Exit with the verdict
      shell: bash
      env:
        PENDING: ${{ steps.audit.outputs.pending }}
      run: exit "$(cat "$PENDING/code")"
