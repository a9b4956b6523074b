# A tag such as v0.2.0 makes an archive for each platform, and a draft release that holds them.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  archives:
    strategy:
      fail-fast: false
      matrix:
        # The first also makes those for aarch64, s390x and mingw.
        machine: [ubuntu-latest, macos-latest, macos-15-intel, windows-latest]
    runs-on: ${{ matrix.machine }}
    steps:
      - uses: actions/checkout@v4
      - run: scripts/release
      - name: Start the program that this machine can run
        run: |
          name=pplfuzz-$(rustc -vV | sed -n 's/^host: //p')
          tar -xzf "dist/$name.tar.gz"
          "$name/pplfuzz" model new llama -o model.gguf
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.machine }}
          path: dist/*.tar.gz

  release:
    needs: archives
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum pplfuzz-*.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --draft --generate-notes pplfuzz-*.tar.gz SHA256SUMS
