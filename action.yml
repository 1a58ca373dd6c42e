name: shardc
description: Check a model's plan against its lock file, and export, verify and pack it.

inputs:
  config:
    description: The config file.
    required: true
  lock:
    description: The lock file that the plan must match. Without one, nothing is compared.
    default: ""
  output:
    description: The folder of the packed bundle. If it is empty, nothing is packed.
    default: packed
  verify:
    description: Whether to compare the bundle with the unsharded model. The runner must have the bundle's target.
    default: "true"

outputs:
  bundle:
    description: The folder of the exported bundle, which holds no weights.
    value: ${{ steps.export.outputs.bundle }}
  packed:
    description: The folder of the packed bundle.
    value: ${{ inputs.output }}

# Inputs reach the shell only as variables, so that they stay text.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        update-environment: false

    - name: Install shardc
      id: install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        tools=$RUNNER_TEMP/shardc-tools
        "$PYTHON" -m venv "$tools"
        "$tools/bin/pip" install --quiet 'uv>=0.8,<1'
        "$tools/bin/uv" pip install --python "$tools/bin/python" --torch-backend cpu \
          --constraint "$GITHUB_ACTION_PATH/constraints.txt" "$GITHUB_ACTION_PATH"
        # Only this one command joins the path, so the job keeps its own Python.
        mkdir -p "$tools/commands"
        ln -sf "$tools/bin/shardc" "$tools/commands/shardc"
        echo "$tools/commands" >>"$GITHUB_PATH"

    - name: Plan, and compare with the lock file
      id: plan
      shell: bash
      env:
        CONFIG: ${{ inputs.config }}
        LOCK: ${{ inputs.lock }}
        VERIFY: ${{ inputs.verify }}
        SHARDC_CACHE: ${{ runner.temp }}/shardc-cache
      run: |
        if [[ $VERIFY != true && $VERIFY != false ]]; then
          echo "error: the input 'verify' must be true or false" >&2
          exit 2
        fi
        status=0
        shardc plan ${LOCK:+"--check=$LOCK"} -- "$CONFIG" 2>&1 | tee "$RUNNER_TEMP/shardc-plan.txt" || status=$?
        # Indented, it is a code block whatever it holds.
        { printf '### The plan\n\n'; sed '/^::/d; s/^/    /' "$RUNNER_TEMP/shardc-plan.txt"; } >>"$GITHUB_STEP_SUMMARY"
        ((status == 0)) || exit "$status"
        # The action's path ends in its version.
        key=$(echo "$GITHUB_ACTION_PATH" | cat - -- "$CONFIG" "$RUNNER_TEMP/shardc-plan.txt" | sha256sum)
        echo "key=${key%% *}" >>"$GITHUB_OUTPUT"

    # Entries are found by content, so an older cache is always safe to restore.
    - uses: actions/cache@v5
      with:
        path: ${{ runner.temp }}/shardc-cache
        key: shardc-${{ runner.arch }}-${{ steps.plan.outputs.key }}
        restore-keys: shardc-${{ runner.arch }}-

    - name: Export, verify and pack
      id: export
      shell: bash
      env:
        CONFIG: ${{ inputs.config }}
        OUTPUT: ${{ inputs.output }}
        VERIFY: ${{ inputs.verify }}
        SHARDC_CACHE: ${{ runner.temp }}/shardc-cache
      run: |
        work=$(mktemp -d "$RUNNER_TEMP/shardc-XXXXXX")
        shardc export --output "$work/bundle" -- "$CONFIG"
        echo "bundle=$work/bundle" >>"$GITHUB_OUTPUT"
        reference=()
        if [[ $VERIFY == true ]]; then
          shardc verify "$work/bundle" --record "$work/reference.record"
          reference=(--reference "$work/reference.record")
        fi
        if [[ -n $OUTPUT ]]; then
          shardc pack "$work/bundle" --output "$OUTPUT" "${reference[@]}"
        fi
