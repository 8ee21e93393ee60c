name: Set up
description: Python, micromamba and the source of torch for the CPU, which is all that .ci/run asks of a machine.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    - shell: bash
      run: |
        # PyPI's torch brings gigabytes of CUDA.
        echo PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu >>"$GITHUB_ENV"
        # The pods' user must be able to reach the checkout.
        chmod o+x "$HOME"
