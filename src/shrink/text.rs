//! Passes that make the texts short and plain, and the padding that the stock tool demands.

use super::Shrinker;
use crate::case::{Case, Run, Text, fingerprint};
use crate::error::Result;
use crate::result::Tokens;

const PLAIN_WORDS: &str =
    "the boat left at dawn and we rowed until the town was a line on the water then the wind came up ";
/// One token in almost every vocabulary.
pub const PLAIN_TOKEN: &[u8] = b" a";
/// A text longer than this is cut in steps of a share of its length, and is left one step clear of the edge: single
/// bytes would take too long, and the exact edge of a stack overflow moves from run to run and program to program.
const FINE_BYTES: usize = 2048;
const COARSE_STEPS: usize = 64;
/// Tokens are made plain one by one only in a text of this many.
const FINE_TOKENS: usize = 64;

pub fn plain_text(bytes: usize) -> Text {
    PLAIN_WORDS.bytes().cycle().take(bytes).collect::<Vec<u8>>().into()
}

/// The first run that has each of the case's texts.
fn runs_by_text(case: &Case) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for run in [&case.a, &case.b].into_iter().chain(case.runs()) {
        if runs.iter().all(|earlier| earlier.text != run.text) {
            runs.push(run.clone());
        }
    }
    runs
}

/// The start of the run's text that is decoded, with up to `spare` tokens more.
fn needed_part(run: &Run, ends: &[usize], spare: usize) -> Option<Text> {
    let end = ends.get(run.batching().tokens() as usize - 1 + spare)?;
    Some(run.text.between(0, *end).into())
}

pub fn cut_tails(shrinker: &mut Shrinker) -> Result<()> {
    for run in runs_by_text(&shrinker.best) {
        let ends = shrinker.oracle.token_ends(&run)?;
        // A cut can join the last tokens into one.
        let cuts = [0, 1, 3].into_iter().filter_map(|spare| needed_part(&run, &ends, spare));
        let cut =
            shrinker.attempt_any(cuts.map(|text| shrinker.best.with_text(&run.text, &text)).collect::<Vec<_>>())?;
        if !cut && (ends.is_empty() || ends.len() > run.batching().tokens() as usize + 3) {
            delete_blocks(shrinker, run.text)?;
        }
    }
    Ok(())
}

/// For a fault in the tokenizer, which sees the whole text.
fn delete_blocks(shrinker: &mut Shrinker, mut text: Text) -> Result<()> {
    let mut block = text.len().div_ceil(2);
    while block > 0 && (text.len() <= FINE_BYTES || block * COARSE_STEPS >= text.len()) {
        let blocks = text.len().div_ceil(block);
        // Once the blocks are many, the middle of a long text is all of a kind.
        let is_worth_trying = |index: &usize| text.len() <= FINE_BYTES || *index < 2 || *index + 2 >= blocks;
        let indexes: Vec<usize> = (0..blocks).rev().filter(is_worth_trying).collect();
        for start in indexes.into_iter().map(|index| index * block) {
            let shorter = Text::from([text.between(0, start), text.between(start + block, text.len())].concat());
            if has_margin(shrinker, &text, &shorter)? && shrinker.attempt(shrinker.best.with_text(&text, &shorter))? {
                text = shorter;
            }
        }
        block /= 2;
    }
    Ok(())
}

/// Whether a long text still shows the fault with one step less in its middle.
fn has_margin(shrinker: &mut Shrinker, old: &Text, new: &Text) -> Result<bool> {
    let (middle, step) = (new.len() / 2, new.len() / COARSE_STEPS);
    let mut closer =
        shrinker.best.with_text(old, &[new.between(0, middle), new.between(middle + step, new.len())].concat().into());
    Ok(new.len() <= FINE_BYTES
        || (shrinker.tried.insert(fingerprint(&closer)) && shrinker.measure(&mut closer)?.is_some()))
}

pub fn make_plain(shrinker: &mut Shrinker) -> Result<()> {
    for run in runs_by_text(&shrinker.best) {
        let words = Run { text: plain_text(8 * run.batching().tokens() as usize + 16), ..run.clone() };
        let ends = shrinker.oracle.token_ends(&words)?;
        let mut wholes: Vec<Text> = [0, 1].into_iter().filter_map(|spare| needed_part(&words, &ends, spare)).collect();
        wholes.extend([plain_text(run.text.len()), vec![b'a'; run.text.len()].into()]);
        let wholes: Vec<Case> = wholes.iter().map(|text| shrinker.best.with_text(&run.text, text)).collect();
        let is_plain = run.text.iter().all(|byte| matches!(byte, b'a'..=b'z' | b' '));
        if !is_plain && !shrinker.attempt_any(wholes)? {
            replace_tokens(shrinker, run)?;
        }
    }
    Ok(())
}

/// Replaces ever smaller blocks of tokens by plain ones, which leaves those that the fault needs.
fn replace_tokens(shrinker: &mut Shrinker, mut run: Run) -> Result<()> {
    let mut ends = shrinker.oracle.token_ends(&run)?;
    let mut block = ends.len().div_ceil(2);
    while block > 0 && block * FINE_TOKENS >= ends.len() {
        for first in (0..ends.len()).step_by(block) {
            let Some(end) = ends.get(first..).and_then(|rest| rest.iter().take(block).next_back()) else { break };
            let start = first.checked_sub(1).map_or(0, |before| ends[before]);
            let count = ends[first..].iter().take(block).filter(|end| **end > start).count();
            let text = &run.text;
            let plainer = Text::from(
                [text.between(0, start), &PLAIN_TOKEN.repeat(count), text.between(*end, text.len())].concat(),
            );
            if shrinker.attempt(shrinker.best.with_text(text, &plainer))? {
                run.text = plainer;
                ends = shrinker.oracle.token_ends(&run)?;
            }
        }
        block /= 2;
    }
    Ok(())
}

/// The case with its two sides' texts long enough for llama-perplexity, and the decoded tokens unchanged.
pub fn padded(case: &Case, tokenize: &mut dyn FnMut(&Run) -> Result<Option<Tokens>>) -> Result<Case> {
    let mut padded = case.clone();
    for run in [&case.a, &case.b] {
        let batching = run.batching();
        let wanted = 2 * batching.chunk as usize;
        let Some(tokens) = tokenize(run)?.filter(|tokens| tokens.len() < wanted) else { continue };
        let decoded = tokens.len().min(batching.tokens() as usize);
        let fillers = [&b" "[..], b"\n", b".", b"0"].map(|joint| {
            [1, 2, 4, 8].map(|bytes| [&run.text[..], joint, &plain_text(bytes * (wanted - tokens.len()) + 2)].concat())
        });
        for text in fillers.into_iter().flatten().map(Text::from) {
            let longer = tokenize(&Run { text: text.clone(), ..run.clone() })?;
            if longer.is_some_and(|longer| longer.len() >= wanted && longer[..decoded] == tokens[..decoded]) {
                padded = padded.with_text(&run.text, &text);
                break;
            }
        }
    }
    Ok(padded)
}
