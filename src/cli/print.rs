//! Results in words, for the terminal.

use std::fmt::Write;

use serde::Serialize;

use crate::engine::Failure;
use crate::terminal::say;
use crate::verdict::{Comparison, SideResult, Verdict};

const SHOWN_CHUNKS: usize = 4;

pub fn json(value: &impl Serialize) {
    say!("{}", serde_json::to_string_pretty(value).unwrap_or_default());
}

/// One line, and llama.cpp's last lines below it.
pub fn failure(failure: &Failure) -> String {
    failure.log.iter().fold(format!("{failure}\n"), |text, line| format!("{text}    | {line}\n"))
}

/// The verdict, then its evidence, indented.
pub fn comparison(comparison: &Comparison) -> String {
    format!("{}\n{}", comparison.verdict, evidence(comparison))
}

pub fn evidence(comparison: &Comparison) -> String {
    let mut text = String::new();
    let mut row = |label: &str, value: String| drop(writeln!(text, "  {label:<11}{}", value.trim_end()));
    // Chunks before the first difference say nothing.
    let first = comparison.difference.as_ref().and_then(|difference| difference.first);
    let skipped = first.map_or(0, |first| first.chunk as usize - 1);
    row("A gave", side(&comparison.a, skipped));
    row("B gave", side(&comparison.b, skipped));
    if let Some(difference) = &comparison.difference {
        let (differing, compared) = (difference.differing, difference.compared);
        let first = first.map(|first| format!(", first at {first}; top-1 flips: {}", difference.top1_flips));
        row("positions", format!("{differing} of {compared} differ{}", first.unwrap_or_default()));
        if let Some(worst) = difference.worst {
            let (mean, median, most) = (difference.mean_kl, difference.median_kl, difference.worst_kl);
            let sample = (difference.measured < compared).then(|| format!(", over {} positions", difference.measured));
            row(
                "KL",
                format!(
                    "mean {mean:.1e}, median {median:.1e}, worst {most:.1e} at {worst}{}",
                    sample.unwrap_or_default()
                ),
            );
            row("logits", format!("differ by up to {:.2e}", difference.max_logit_difference));
        }
    }
    if let Some(noise) = &comparison.noise {
        let measured = noise
            .yardstick
            .map(|level| format!("harmless changes give {:.1e} and {:.1e}; ", level.median, level.worst));
        let (median, worst) = (noise.limit.median, noise.limit.worst);
        row(
            "yardstick",
            format!("{}`wrong` is above median {median:.1e} or worst {worst:.1e}", measured.unwrap_or_default()),
        );
    }
    if comparison.verdict == Verdict::Indistinguishable {
        row("remark", "the tool engine sees 16-bit log-probabilities, so the last bits may still differ".into());
    }
    comparison.remark.iter().for_each(|remark| row("remark", remark.clone()));
    text
}

fn side(side: &SideResult, skipped: usize) -> String {
    if let Some(failed) = &side.failure {
        return failure(failed);
    }
    let chunks = &side.summary.chunks;
    let shown = (1..).zip(chunks).skip(skipped).take(SHOWN_CHUNKS);
    let mut parts: Vec<String> =
        shown.map(|(number, chunk)| format!("[{number}]{}", chunk.perplexity.unwrap_or(f64::NAN))).collect();
    parts.extend((chunks.len() > parts.len()).then(|| format!("({} chunks)", chunks.len())));
    parts.extend(chunks.is_empty().then(|| format!("{} tokens", side.summary.tokens)));
    parts.extend(side.non_finite.map(|position| format!("NaN or infinity from {position}")));
    parts.join(" ")
}
