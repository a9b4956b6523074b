//! What the flags of llama.cpp's programs that are no knobs mean for a search.

use super::Relation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It can't touch the logits of a given text.
    Inert,
    /// It decides which calls a program makes on its cache. These relations make the same ones.
    Routes(&'static [Relation]),
    /// It can touch logits, in a way that no knob or route does.
    Untested,
}

/// Each takes one value, which may itself start with `-`.
const FREE_TEXT: &str = "-p --prompt -sys --system-prompt -r --reverse-prompt --in-prefix --in-suffix --grammar \
    --api-key --chat-template --dry-sequence-breaker";

/// A trailing `*` stands for any ending, and `--no-X` counts as `--X`. The first match decides.
const ROLES: &[(Role, &str)] = {
    use Relation::*;
    &[
        (Role::Routes(&[Sequences, Neighbour, Interleave, Copy]), "-np --parallel -cb --cont-batching"),
        (Role::Routes(&[Shift, Redo]), "--cache-reuse --context-shift --keep"),
        (
            Role::Routes(&[Redo, Irregular]),
            "-md --model-draft -hfd -hfrd --hf-repo-draft --draft* --spec-* -ngld --gpu-layers-draft \
             --n-gpu-layers-draft -devd --device-draft -cd --ctx-size-draft -ctkd -ctvd",
        ),
        (
            Role::Routes(&[Restore, Redo]),
            "-ctxcp --ctx-checkpoints --swa-checkpoints -cpent --checkpoint-* -cram --cache-ram --cache-idle-slots \
             --slot-save-path --prompt-cache*",
        ),
        (Role::Routes(&[Redo, History]), "--cache-prompt -sps --slot-prompt-similarity"),
        (Role::Untested, "-mm --mmproj* --models-preset"),
        (Role::Inert, FREE_TEXT),
        // Sampling
        (
            Role::Inert,
            "--temp* --top-* --min-p --typical* --repeat-* --presence-penalty --frequency-penalty --dry-* --xtc-* \
             --dynatemp-* --mirostat* --adaptive-* --sampler* --sampling-seq -s --seed --ignore-eos -l --logit-bias \
             --grammar-file -j -jf --json-schema* -bs --backend-sampling -n --predict --n-predict",
        ),
        // Serving
        (
            Role::Inert,
            "--host --port --path --api-* --ssl-* -a --alias --tags -to --timeout --threads-http --metrics --props \
             --slot* --webui* --ui --ui-* -nocb --sleep-idle-seconds --models-* --reuse-port -dt --defrag-thold --tools \
             -hft --hf-token",
        ),
        // Prompts and chat
        (
            Role::Inert,
            "-f --file -bf --binary-file -sysf --system-prompt-file -e --escape -i -if --interactive* -cnv -no-cnv \
             --conversation -st --single-turn -mli --multiline-input --jinja --chat-template-* -rea --reasoning* \
             --prefill-assistant -sp --special --in-prefix-bos --display-prompt --simple-io -co --color --show-timings",
        ),
        // Logging, benchmarking and housekeeping
        (
            Role::Inert,
            "-v -lv --verbos* --log-* --perf --warmup --offline --mlock --numa --prio* --poll* -C -Cr -Cb -Crb \
             --cpu-mask* --cpu-range* --cpu-strict* -fit -fitt -fitc --fit* --check-tensors -dio -ndio --direct-io \
             --repetitions --delay --progress --output --output-err --n-prompt --n-gen --n-depth -pg",
        ),
    ]
};

fn is_listed(list: &str, flag: &str) -> bool {
    list.split_whitespace().any(|entry| entry.strip_suffix('*').map_or(flag == entry, |start| flag.starts_with(start)))
}

pub fn takes_free_text(flag: &str) -> bool {
    is_listed(FREE_TEXT, flag)
}

impl Role {
    pub fn of(flag: &str) -> Option<Role> {
        let listed = |flag: &str| ROLES.iter().find(|(_, list)| is_listed(list, flag)).map(|(role, _)| *role);
        // What is turned off needs no testing.
        let turned_off = || listed(&format!("--{}", flag.strip_prefix("--no-")?)).map(|_| Role::Inert);
        listed(flag).or_else(turned_off)
    }
}
