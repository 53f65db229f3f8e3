name: ttsconform
description: Check a backend's text-to-speech ops for tolerance, latency and hangs.

inputs:
  backends:
    description: The backends to test, separated by spaces. Each must run, or the step fails.
    required: true
  name:
    description: Names this job in the dashboard and its artifact. Give each job of a matrix its own.
    default: ttsconform
  ggml-lib:
    description: A directory with your build of ggml.
  tier:
    description: smoke, standard or full.
    default: smoke
  expectations:
    description: A file of known failures.
  baseline:
    description: Earlier results of this job. A regression fails the step.
  gpu:
    description: Set to true to fail unless each GPU backend runs on real hardware, and not on lavapipe.
  select:
    description: Run only the cases that match this pytest -k expression.
  processes:
    description: Test this many backends at once, for a machine with several devices.
  extras:
    description: The extras to install, separated by commas, such as ort or torch.
  python:
    description: The interpreter of an environment that holds your vendor's torch or onnxruntime. By default, Python 3.14 is set up.

outputs:
  results:
    description: The directory with results.json, index.html, junit.xml and summary.md.
    value: ${{ runner.temp }}/ttsconform-${{ inputs.name }}/${{ inputs.name }}

runs:
  using: composite
  steps:
    - id: python
      if: inputs.python == ''
      uses: actions/setup-python@v7
      with:
        update-environment: false # the caller's PATH stays as it is
        python-version: "3.14"

    - id: install
      shell: bash
      working-directory: ${{ github.action_path }}
      env:
        PYTHON: ${{ inputs.python || steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
        PROCESSES: ${{ inputs.processes }}
      run: |
        "$PYTHON" -m pip install ".${EXTRAS:+[$EXTRAS]}" ${PROCESSES:+pytest-xdist}

    # Inputs reach the shell as variables, never as script.
    - id: test
      shell: bash
      env:
        PYTHON: ${{ inputs.python || steps.python.outputs.python-path }}
        NAME: ${{ inputs.name }}
        BACKENDS: ${{ inputs.backends }}
        GGML_LIB: ${{ inputs.ggml-lib }}
        TIER: ${{ inputs.tier }}
        EXPECTATIONS: ${{ inputs.expectations }}
        BASELINE: ${{ inputs.baseline }}
        GPU: ${{ inputs.gpu }}
        SELECT: ${{ inputs.select }}
        PROCESSES: ${{ inputs.processes }}
      run: |
        set -f
        options=(--tier "$TIER" --out "$RUNNER_TEMP/ttsconform-$NAME/$NAME")
        for backend in ${BACKENDS:?name at least one backend}; do options+=(--backend "$backend" --require "$backend"); done
        [ -z "$GGML_LIB" ] || options+=(--ggml-lib "$GGML_LIB")
        [ -z "$EXPECTATIONS" ] || options+=(--expectations "$EXPECTATIONS")
        [ -z "$BASELINE" ] || options+=(--baseline "$BASELINE")
        [ "$GPU" != true ] || options+=(--require-gpu)
        [ -z "$SELECT" ] || options+=(-k "$SELECT")
        [ -z "$PROCESSES" ] || options+=(-n "$PROCESSES")
        "$PYTHON" -m ttsconform.tools run "${options[@]}"

    - id: summarise
      if: always()
      shell: bash
      env:
        PYTHON: ${{ inputs.python || steps.python.outputs.python-path }}
        NAME: ${{ inputs.name }}
      run: |
        out="$RUNNER_TEMP/ttsconform-$NAME/$NAME"
        mkdir -p "$out"
        # A killed run leaves results but no report. The report of such a run is red: status 1.
        [ -f "$out/summary.md" ] || "$PYTHON" -m ttsconform.tools report "$out" --out "$out" --require "$NAME" || [ $? = 1 ]
        cat "$out/summary.md" >> "$GITHUB_STEP_SUMMARY"

    # The artifact holds a directory with the job's name, so that many can be unpacked side by side.
    - if: always()
      uses: actions/upload-artifact@v7
      with:
        name: results-${{ inputs.name }}
        path: ${{ runner.temp }}/ttsconform-${{ inputs.name }}
        overwrite: true
