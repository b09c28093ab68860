name: Publish

on:
  push:
    tags: ["gaudi-*-v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yml

  build:
    runs-on: ubuntu-24.04
    outputs:
      package: ${{ steps.build.outputs.package }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - id: build
        name: Build the tag's package alone
        run: |
          python -m pip install "pip>=25.1"
          python -m pip install --group release
          PYTHONPATH=tools python -m release --from_tag "$GITHUB_REF_NAME"
          echo "package=${GITHUB_REF_NAME%-v*}" >> "$GITHUB_OUTPUT"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  # A job of its own, so that no code of the repository runs where an identity token can be had.
  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    environment: pypi-${{ needs.build.outputs.package }}
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist/
      - uses: pypa/gh-action-pypi-publish@release/v1
