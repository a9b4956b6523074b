# For a llama.cpp fork: save this as .github/workflows/pplfuzz.yml, and set the repository variable PPLFUZZ_REPOSITORY
# to pplfuzz's git URL. PPLFUZZ_REVISION may name the commit to install.
name: pplfuzz

on: pull_request

permissions:
  contents: read

jobs:
  pplfuzz:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          path: head
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base

      - name: Install pplfuzz
        env:
          REPOSITORY: ${{ vars.PPLFUZZ_REPOSITORY }}
          REVISION: ${{ vars.PPLFUZZ_REVISION }}
        run: |
          cargo install --git "${REPOSITORY:?set the repository variable PPLFUZZ_REPOSITORY}" \
            ${REVISION:+--rev "$REVISION"} --locked --no-default-features pplfuzz

      - name: Build libllama at both commits
        id: build
        run: |
          for checkout in base head; do
            cmake -S "$checkout" -B "$checkout/build" -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON \
              -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_EXAMPLES=OFF \
              -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_CURL=OFF
            cmake --build "$checkout/build" --target llama --parallel "$(nproc)"
          done

      # Faults that this fork has fixed, each put there by `pplfuzz corpus add tests/pplfuzz FINDING`.
      # pplfuzz's own corpora/regressions would fail every job, since it holds faults that upstream still has.
      - name: Replay the fork's corpus
        if: hashFiles('head/tests/pplfuzz/**') != ''
        run: pplfuzz replay head/tests/pplfuzz --build head/build --junit replay.xml

      # Only a fault that the base lacks fails the job. Where a change is meant to alter logits, accept its finding
      # with `pplfuzz corpus add tests/pplfuzz-known FINDING`, and remove it again once the change is merged.
      - name: Fuzz the change against its base
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: |
          mkdir -p head/tests/pplfuzz-known
          pplfuzz fuzz --a head/build --base base/build --known head/tests/pplfuzz-known \
            --time 3m --max-findings 3 --summary "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: pplfuzz
          path: |
            replay.xml
            crashes
          if-no-files-found: ignore
