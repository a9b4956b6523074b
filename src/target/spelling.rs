//! A side in the flags that one of a build's programs takes, going by its `--help`.

use crate::case::{Help, Kind, Knob, Side};

/// Passed where a build has them. It would otherwise fit settings to free memory, or stamp its log with the time.
const STEADYING: &[&[&str]] =
    &[&["-fit", "off"], &["--no-warmup"], &["--no-escape"], &["--no-log-prefix"], &["--no-log-timestamps"]];

pub fn has(help: &Help, knob: Knob) -> bool {
    spelling(help, knob.spec().flags).is_some() || (knob == Knob::NoMmap && help.of("--load-mode").is_some())
}

fn spelling<'a>(help: &Help, spellings: &[&'a str]) -> Option<&'a str> {
    spellings.iter().copied().find(|flag| help.of(flag).is_some())
}

/// Defaults are spelled out too, since a configuration file can change them.
pub fn words(help: &Help, side: &Side) -> Vec<String> {
    let mut knobs = side.knobs.clone();
    knobs.set(Knob::BatchThreads, knobs.batch_threads());
    knobs.set(Knob::Threads, knobs.threads());
    let steadying =
        STEADYING.iter().filter(|words| help.of(words[0]).is_some()).flat_map(|words| words.iter().copied());
    let settings = Knob::ALL.iter().filter_map(|&knob| spell(help, knob, knobs.get(knob)?)).flatten();
    steadying.chain(settings).map(String::from).chain(side.unknown.iter().cloned()).collect()
}

/// `None` where this build has no way to say it.
fn spell<'a>(help: &Help, knob: Knob, value: &'a str) -> Option<Vec<&'a str>> {
    let Some(flag) = spelling(help, knob.spec().flags) else {
        return (knob == Knob::NoMmap && value == "on").then(|| vec!["--load-mode", "none"]);
    };
    let placeholder = &help.of(flag)?.placeholder;
    match knob.spec().kind {
        Kind::Toggle { off } if value == "off" => Some(vec![spelling(help, off)?]),
        Kind::Toggle { .. } => Some(vec![flag]),
        _ if knob == Knob::FlashAttention && placeholder.is_empty() => (value == "on").then(|| vec![flag]),
        Kind::List { accumulates: true } if !placeholder.contains("...") => {
            Some(value.split(',').flat_map(|item| [flag, item]).collect())
        }
        _ => Some(vec![flag, value]),
    }
}
