//! Reads what llama.cpp's programs print and write. Nothing here trusts its input, or touches a file or a process.

use std::io::{self, Read};
use std::path::PathBuf;

use crate::result::{Device, Stage};

/// The saved log-probabilities reach this far below the top one, and whatever lies deeper is saved as the deepest.
const DEPTH: f32 = 16.0;
/// Far above any real vocabulary, and small enough to allocate a row for.
const MAX_VOCABULARY: usize = 1 << 22;

/// The devices in the output of `--list-devices`, which leaves the CPU out.
pub fn devices(list: &str) -> Vec<Device> {
    let device = |line: &str| {
        let (name, rest) = line.strip_prefix("  ")?.split_once(": ")?;
        let (description, memory) = rest.strip_suffix(" MiB free)")?.rsplit_once(" (")?;
        Some(Device {
            name: name.to_owned(),
            description: description.to_owned(),
            backend: name.trim_end_matches(|c: char| c.is_ascii_digit()).to_owned(),
            free_bytes: memory.rsplit(' ').next()?.parse::<u64>().ok()?.saturating_mul(1 << 20),
            is_gpu: !matches!(name, "BLAS" | "CPU"),
        })
    };
    list.lines().skip_while(|line| !line.starts_with("Available devices")).filter_map(device).collect()
}

/// The paths in the dynamic loader's list of what a program loads.
pub fn loaded_libraries(list: &str) -> Vec<PathBuf> {
    let path = |line: &str| Some(line.rsplit_once(" (0x")?.0.rsplit(" => ").next()?.trim_start().into());
    list.lines().filter_map(path).collect()
}

/// The `[1, 2, 3]` of `llama-tokenize --ids`.
pub fn token_list(output: &str) -> Option<Vec<i32>> {
    let list = output.lines().rev().find_map(|line| line.strip_prefix('[')?.strip_suffix(']'))?;
    list.split_terminator(", ").map(|token| token.parse().ok()).collect()
}

/// llama-perplexity's results, in its own digits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Printed {
    /// The perplexity of all the chunks so far, after each one.
    pub running: Vec<String>,
    pub estimate: Option<String>,
    /// Whether the log reaches the final estimate, or the complaint that stands in for one.
    pub complete: bool,
}

impl Printed {
    /// Results go to stdout and the estimate to stderr, so other messages may stand anywhere between them.
    pub fn parse(log: &str) -> Printed {
        let mut running = Vec::new();
        let mut rest = log.rsplit_once("calculating perplexity").map_or(log, |(_, after)| after);
        while let Some((_, after)) = rest.split_once(&format!("[{}]", running.len() + 1)) {
            rest = after;
            let length = after.find(|c: char| !c.is_ascii_alphanumeric() && c != '.' && c != '-').unwrap_or(0);
            let (value, end) = after.split_at(length);
            if end.starts_with(',') && value.parse::<f64>().is_ok() {
                running.push(value.to_owned());
            }
        }
        let estimate = rest.find("Final estimate").and_then(|start| rest[start..].split_once('\n'));
        let complete = estimate.is_some() || rest.contains("Unexpected negative standard deviation");
        Printed { running, estimate: estimate.map(|(line, _)| line.trim_end().to_owned()), complete }
    }

    /// The running values as the one line that the tool prints.
    pub fn line(&self) -> String {
        (1..).zip(&self.running).map(|(number, value)| format!("[{number}]{value},")).collect()
    }

    /// Each chunk's own mean NLL, as far as four decimals of a running value tell it.
    pub fn chunk_nlls(&self) -> Vec<f64> {
        let total = |(count, value): (u32, &String)| f64::from(count) * value.parse().map_or(f64::NAN, f64::ln);
        let totals: Vec<f64> = [0.0].into_iter().chain((1..).zip(&self.running).map(total)).collect();
        totals.windows(2).map(|pair| if pair[1].is_infinite() { pair[1] } else { pair[1] - pair[0] }).collect()
    }
}

/// How far llama-perplexity had come, going by the last sign in its log.
pub fn stage(log: &str) -> Stage {
    const SIGNS: &[(&str, Stage)] = &[
        ("llama_context:", Stage::Context),
        ("llama_init_from_model:", Stage::Context),
        ("failed to create context", Stage::Context),
        ("warming up the model", Stage::Decode),
        ("tokenizing the input", Stage::Tokenize),
    ];
    // Decoding logs lines about the context too.
    if log.contains("calculating perplexity") {
        return Stage::Decode;
    }
    let seen = SIGNS.iter().filter_map(|(sign, stage)| Some((log.rfind(sign)?, *stage)));
    seen.max_by_key(|(at, _)| *at).map_or(Stage::Load, |(_, stage)| stage)
}

/// Why the tool won't take this command line or model, whatever the build's health.
pub fn objection(log: &str) -> Option<String> {
    if log.contains("GGML_ASSERT(!llama_vocab_get_add_eos") {
        return Some("the model's vocabulary adds EOS, which llama-perplexity doesn't allow".into());
    }
    let is_about_flags =
        |line: &&str| line.starts_with("error: invalid argument") || line.starts_with("error while handling argument");
    let line = log.lines().find(is_about_flags)?.replace(char::is_control, "");
    let buffers = log.lines().skip_while(|line| !line.starts_with("Available buffer types")).skip(1);
    let buffers: Vec<&str> = buffers.map_while(|line| line.strip_prefix("  ")).collect();
    let way_out = if buffers.is_empty() { String::new() } else { format!("; there are {}", buffers.join(", ")) };
    Some(format!("llama-perplexity says: {line}{way_out}"))
}

/// Where llama.cpp returned an error, the log up to its reason. The tool adds the same words to every refusal, then its
/// timings, and in some builds a crash of its own.
pub fn refusal(log: &str) -> Option<&str> {
    let marks = ["failed to load model", "failed to create context", "failed to eval", "failed to decode"];
    let first = marks.iter().filter_map(|mark| log.find(mark)).min()?;
    Some(&log[..log[..first].rfind('\n').unwrap_or(log.len())])
}

/// The start of a `--kl-divergence-base` file. A row for each scored position follows it.
#[derive(Debug, PartialEq)]
pub struct Saved {
    pub chunk: usize,
    pub vocabulary: usize,
    /// Of the chunks that are scored.
    pub tokens: Vec<i32>,
}

impl Saved {
    pub fn read(stream: &mut impl Read) -> io::Result<Saved> {
        let mut start = [0; 20];
        stream.read_exact(&mut start)?;
        let numbers = start[8..].as_chunks().0;
        let [chunk, vocabulary, chunks] = [0, 1, 2].map(|index| u64::from(u32::from_ne_bytes(numbers[index])));
        if !start.starts_with(b"_logits_") || !(1..=MAX_VOCABULARY as u64).contains(&vocabulary) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // Nothing is allocated before its bytes have come.
        let (mut bytes, length) = (Vec::new(), (chunk * chunks).saturating_mul(4));
        if stream.take(length).read_to_end(&mut bytes)? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let tokens = bytes.as_chunks().0.iter().map(|token| i32::from_ne_bytes(*token)).collect();
        Ok(Saved { chunk: chunk as usize, vocabulary: vocabulary as usize, tokens })
    }

    /// A row is a step and a floor in f32, then each token's steps above the floor in 16 bits, to an even count.
    pub fn row_bytes(&self) -> usize {
        8 + 2 * self.vocabulary.next_multiple_of(2)
    }
}

/// Turns a saved row into log-probabilities, and returns the floor.
pub fn decode_row(bytes: &[u8], row: &mut [f32]) -> f32 {
    let Some((start, steps)) = bytes.split_first_chunk::<8>() else { return f32::NAN };
    let [step, floor] = [0, 1].map(|index| f32::from_ne_bytes(start.as_chunks().0[index]));
    for (value, steps) in row.iter_mut().zip(steps.as_chunks().0) {
        *value = floor + step * f32::from(u16::from_ne_bytes(*steps));
    }
    floor
}

/// Makes exact logits comparable with a saved row. Without this, the chance that clipping lends to the unlikely tokens
/// of a large vocabulary would pass for a difference.
pub fn as_tool_saves(logits: &mut [f32]) {
    let top = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let log_total = logits.iter().map(|logit| f64::from((logit - top).exp())).sum::<f64>().ln() as f32;
    logits.iter_mut().for_each(|logit| *logit = (*logit - top).max(-DEPTH) - log_total);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_device_keeps_the_brackets_in_its_description() {
        let list = "  Device 0: a card (1 MiB, 1 MiB free)\nAvailable devices:\n  \
                    HRX10: pipe (256 bits) (2048 MiB, 3 MiB free)\n  BLAS: MKL (0 MiB, 0 MiB free)\n";
        let [card, blas] = &devices(list)[..] else { panic!("wanted two devices") };
        assert_eq!((&card.backend[..], &card.description[..], card.free_bytes), ("HRX", "pipe (256 bits)", 3 << 20));
        assert!(card.is_gpu && !blas.is_gpu);
    }

    #[test]
    fn results_are_found_among_other_messages() {
        let printed =
            Printed::parse("[1]9.0,\ncalculating perplexity\nx[1] y\n[1]2.0000,note\n[2]4.0000,Final estimate: 4\n");
        assert_eq!(printed.line(), "[1]2.0000,[2]4.0000,");
        assert_eq!((printed.estimate.as_deref(), printed.complete), (Some("Final estimate: 4"), true));
        assert!((printed.chunk_nlls()[1].exp() - 8.0).abs() < 1e-9);
    }

    #[test]
    fn a_log_cut_anywhere_is_incomplete_and_gives_no_half_value() {
        let log = "[1]2.5000,[2]-nan,\nFinal estimate: PPL = 2.5 +/- 0.1\n";
        for end in 0..log.len() {
            let printed = Printed::parse(&log[..end]);
            assert!(!printed.complete && log.starts_with(&printed.line()), "{end}");
        }
    }

    #[test]
    fn a_saved_row_decodes_to_what_its_exact_logits_are_clipped_to() {
        let mut exact = [7.0, 3.0, -50.0];
        as_tool_saves(&mut exact);
        let steps = [65535u16, 49151, 0, 0].map(u16::to_ne_bytes);
        let bytes =
            [[16.0 / 65535.0, -16.01815f32].map(f32::to_ne_bytes).as_flattened(), steps.as_flattened()].concat();
        let mut saved = [0.0; 3];
        assert_eq!(decode_row(&bytes, &mut saved), saved[2]);
        assert!(exact.iter().zip(saved).all(|(exact, saved)| (exact - saved).abs() < 2e-4), "{exact:?} {saved:?}");
    }

    #[test]
    fn a_file_that_promises_more_than_it_holds_is_refused() {
        let start = [&b"_logits_"[..], [u32::MAX, 300, u32::MAX].map(u32::to_ne_bytes).as_flattened()].concat();
        assert_eq!(Saved::read(&mut &start[..]).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    proptest! {
        #![proptest_config(crate::seeded_properties(512))]

        #[test]
        fn no_output_causes_a_panic(log in r"(\[[12]\]|Final estimate|Available devices\n| MiB free\)| \(|: |-|  |[,.\n1é\[\]]){0,40}") {
            let printed = Printed::parse(&log);
            prop_assert_eq!(printed.chunk_nlls().len(), printed.running.len());
            let _ = (crate::case::Help::parse(&log), devices(&log), token_list(&log), stage(&log), objection(&log), refusal(&log), loaded_libraries(&log));
        }
    }
}
