name: Conformance

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true # a job that waits for an offline runner must not hold up the next run

jobs:
  hosted:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux, os: ubuntu-latest, backends: torch-cpu ort-cpu, extras: "torch,ort" }
          - { name: windows, os: windows-latest, backends: torch-cpu ort-cpu, extras: "torch,ort" }
          - { name: macos, os: macos-latest, backends: torch-cpu ort-cpu, extras: "torch,ort" }
          - { name: lavapipe, os: ubuntu-latest, backends: vulkan, extras: "" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - if: matrix.name == 'lavapipe'
        run: sudo apt-get update && sudo apt-get install -y libvulkan1 mesa-vulkan-drivers
      - uses: ./
        with:
          name: ${{ matrix.name }}
          backends: ${{ matrix.backends }}
          extras: ${{ matrix.extras }}

  # Each vendor's job is off until its variable names an interpreter, and is skipped for a fork's pull request.
  nvidia:
    if: vars.NVIDIA_PYTHON != '' && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, nvidia]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./
        with:
          name: nvidia
          backends: ${{ vars.NVIDIA_BACKENDS || 'torch-cuda vulkan' }}
          python: ${{ vars.NVIDIA_PYTHON }}
          extras: onnx
          gpu: true

  amd:
    if: vars.AMD_PYTHON != '' && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, amd]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./
        with:
          name: amd
          backends: ${{ vars.AMD_BACKENDS || 'torch-rocm vulkan' }}
          python: ${{ vars.AMD_PYTHON }}
          extras: onnx
          gpu: true

  intel:
    if: vars.INTEL_PYTHON != '' && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, intel]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: ./
        with:
          name: intel
          backends: ${{ vars.INTEL_BACKENDS || 'vulkan' }}
          python: ${{ vars.INTEL_PYTHON }}
          extras: onnx
          gpu: true

  report:
    # Not the GPU jobs: with its runner offline, one would stay queued for 24 hours.
    needs: hosted
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 75
    permissions:
      actions: read
      contents: read
    steps:
      - id: wait
        env:
          GH_TOKEN: ${{ github.token }}
          MAX_QUEUE_SECONDS: 300
        run: |
          while true; do
            states=$(gh api "repos/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID/jobs" \
              --jq '.jobs[] | select(.name | IN("nvidia", "amd", "intel")) | "\(.name) \(.status) \(.conclusion)"')
            if ! grep -q in_progress <<< "$states"; then
              grep -qv completed <<< "$states" || break
              [ "$SECONDS" -lt "$MAX_QUEUE_SECONDS" ] || break
            fi
            sleep 20
          done
          echo "gpu-jobs=$(awk '$3 != "skipped" { printf "%s ", $1 }' <<< "$states")" >> "$GITHUB_OUTPUT"
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - run: python -m pip install .
      - uses: actions/download-artifact@v8
        with:
          pattern: results-*
          merge-multiple: true
          path: jobs
      - id: merge
        env:
          # Every job that was expected. One that sent nothing is shown as missing, and is red.
          JOBS: linux windows macos lavapipe ${{ steps.wait.outputs.gpu-jobs }}
        run: |
          mkdir -p jobs
          read -ra expected_jobs <<< "$JOBS"
          status=0
          ttsconform report jobs --out dashboard --require "${expected_jobs[@]}" || status=$?
          cat dashboard/summary.md >> "$GITHUB_STEP_SUMMARY"
          exit "$status"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: dashboard
          path: dashboard
          overwrite: true

  # A red dashboard is published too: the last green one would mislead.
  publish:
    needs: report
    if: ${{ !cancelled() && vars.PUBLISH_DASHBOARD == 'true' && github.ref == 'refs/heads/main' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dashboard
          path: dashboard
      - uses: actions/upload-pages-artifact@v5
        with:
          path: dashboard
      - id: deploy
        uses: actions/deploy-pages@v5
