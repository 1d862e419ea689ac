name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.13"
      - run: python -m pip install build cibuildwheel==4.4.0
      - run: python -m build --sdist
      - name: Build, repair and test the wheel, from the sdist so that a file missing there shows
        run: python -m cibuildwheel --output-dir dist dist/*.tar.gz
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  other-versions:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", route: oldest_torch }
          - { python: "3.13", route: newest_torch }
          - { python: "3.10", route: unsupported_torch }
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: WHEEL=$(realpath dist/*.whl) bash scripts/check_installs.sh ${{ matrix.route }}

  release:
    if: github.event_name == 'push'
    needs: [build, other-versions]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
      TAG: ${{ github.ref_name }}
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - name: The tag names the version that was built
        run: ls "dist/ex_kernels-${TAG#v}.tar.gz"
      - run: |
          gh release view "$TAG" >/dev/null 2>&1 || gh release create "$TAG" --verify-tag --generate-notes
          gh release upload "$TAG" dist/*

  pypi:
    needs: release # which runs for a tag alone, and has matched it with the version
    runs-on: ubuntu-24.04
    environment:
      name: pypi
      url: https://pypi.org/p/ex-kernels
    permissions:
      id-token: write # trusted publishing: PyPI takes this job's identity in place of a stored token
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
