//! Flags of llama.cpp's programs that can't touch the logits of a given text, and are dropped from a side.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inert {
    /// Takes one value, which may itself start with `-`.
    FreeText,
    /// Takes whatever plain words follow it.
    Plain,
}

const FREE_TEXT: &str = "-p --prompt -sys --system-prompt -r --reverse-prompt --in-prefix --in-suffix --grammar \
    --api-key --chat-template --dry-sequence-breaker";

/// A trailing `*` stands for any ending. `--no-X` counts as `--X`.
const PLAIN: &[&str] = &[
    // Sampling
    "--temp* --top-* --min-p --typical* --repeat-* --presence-penalty --frequency-penalty --dry-* --xtc-* --dynatemp-* \
     --mirostat* --adaptive-* --sampler* --sampling-seq -s --seed --ignore-eos -l --logit-bias --grammar-file -j -jf \
     --json-schema* -bs --backend-sampling -n --predict --n-predict",
    // Serving
    "--host --port --path --api-* --ssl-* -a --alias --tags -to --timeout --threads-http --metrics --props --slot* -sps \
     --webui* --ui --ui-* -np --parallel -cb -nocb --cont-batching --cache-reuse --cache-prompt --cache-idle-slots -cram \
     --cache-ram -ctxcp --ctx-checkpoints --swa-checkpoints --checkpoint-* --context-shift --keep --sleep-idle-seconds \
     --models-* --reuse-port -dt --defrag-thold",
    // Prompts and chat
    "-f --file -bf --binary-file -sysf --system-prompt-file --prompt-cache* -e --escape -i -if --interactive* -cnv \
     -no-cnv --conversation -st --single-turn -mli --multiline-input --jinja --chat-template-* -rea --reasoning* \
     --prefill-assistant -sp --special --in-prefix-bos --display-prompt --simple-io -co --color --show-timings",
    // Other models, whose work is checked by or never reaches the main one
    "-md --model-draft --draft* --spec-* -ngld --gpu-layers-draft --n-gpu-layers-draft -devd --device-draft -cd \
     --ctx-size-draft -ctkd -ctvd -mm --mmproj*",
    // Logging and housekeeping
    "-v -lv --verbos* --log-* --perf --warmup --offline --mlock --numa --prio* --poll* -C -Cr -Cb -Crb --cpu-mask* \
     --cpu-range* --cpu-strict* -fit -fitt -fitc --fit* --check-tensors -dio -ndio --direct-io",
];

pub fn classify(flag: &str) -> Option<Inert> {
    let positive = flag.strip_prefix("--no-").map(|rest| format!("--{rest}"));
    let listed = |list: &str| {
        list.split_whitespace().any(|entry| {
            [Some(flag), positive.as_deref()].into_iter().flatten().any(|flag| match entry.strip_suffix('*') {
                Some(start) => flag.starts_with(start),
                None => flag == entry,
            })
        })
    };
    if listed(FREE_TEXT) {
        Some(Inert::FreeText)
    } else {
        PLAIN.iter().any(|list| listed(list)).then_some(Inert::Plain)
    }
}
