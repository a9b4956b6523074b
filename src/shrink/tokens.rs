//! Passes that decode fewer tokens: preludes, chunks, their length, and sequences.

use super::Shrinker;
use super::text::{PLAIN_TOKEN, plain_text};
use crate::case::{Case, Knob, Run, Text, rules};
use crate::error::Result;

pub fn drop_preludes(shrinker: &mut Shrinker) -> Result<()> {
    let sides: [fn(&mut Case) -> &mut Vec<Run>; 2] = [|case| &mut case.a.prelude, |case| &mut case.b.prelude];
    for prelude in sides {
        let mut length = prelude(&mut shrinker.best).len();
        while length > 0 {
            let mut start = 0;
            while start < prelude(&mut shrinker.best).len() {
                let mut candidate = shrinker.best.clone();
                let runs = prelude(&mut candidate);
                runs.drain(start..runs.len().min(start + length));
                start += if shrinker.attempt(candidate)? { 0 } else { length };
            }
            length /= 2;
        }
    }
    Ok(())
}

/// Edits the runs that have the case's own chunk length. Other runs of a prelude came from other cases.
fn edit_alike(case: &Case, mut edit: impl FnMut(&mut Run)) -> Case {
    case.edited(|run| {
        if run.batching().chunk == case.chunk_tokens() {
            edit(run);
        }
    })
}

/// The case with its texts begun `tokens` tokens later.
fn skipping(case: &Case, ends: &[usize], tokens: usize) -> Case {
    // A BOS has no text, and comes back by itself.
    let adds_bos = ends.first() == Some(&0);
    let start = (tokens + usize::from(adds_bos)).checked_sub(1).and_then(|last| ends.get(last)).copied().unwrap_or(0);
    let cut = |text: &Text| {
        // No text can start inside a character, so plain tokens stand in for the rest of its bytes.
        let whole = text.boundary(start);
        let lost = ends.iter().filter(|end| (start + 1..=whole).contains(end)).count();
        Text::from([&PLAIN_TOKEN.repeat(lost), text.between(whole, text.len())].concat())
    };
    case.with_text(&case.a.text, &cut(&case.a.text)).with_text(&case.b.text, &cut(&case.b.text))
}

fn with_chunks(case: &Case, chunks: u32) -> Case {
    edit_alike(case, |run| run.side.knobs.set(Knob::Chunks, chunks))
}

pub fn fewer_chunks(shrinker: &mut Shrinker) -> Result<()> {
    let (start, focus) = (shrinker.best.clone(), shrinker.focus);
    let batching = start.a.batching();
    let Some(known @ 2..) = batching.chunks else { return Ok(()) };
    let ends = shrinker.oracle.token_ends(&start.a)?;
    shrinker.descend(1, known, |_, chunks| {
        let first = with_chunks(&start, chunks);
        let last_wanted = focus.map_or(known as usize, |focus| focus / batching.chunk as usize + 1);
        let skipped = last_wanted.saturating_sub(chunks as usize) * batching.chunk as usize;
        vec![skipping(&first, &ends, skipped), first]
    })
}

/// How the other sizes follow a chunk's new length.
#[derive(Clone, Copy, PartialEq)]
enum Follow {
    /// They stay, as far as they fit.
    Stay,
    /// They keep their proportion to the chunk.
    Scale,
    /// The ubatch becomes this; where the sides' differ, the smaller becomes 1.
    Ubatch(u32),
}

fn resized(case: &Case, chunk: u32, follow: Follow) -> Case {
    let old = case.chunk_tokens();
    let scaled = |size: u32| {
        if follow == Follow::Stay { size } else { (u64::from(size) * u64::from(chunk) / u64::from(old)).max(1) as u32 }
    };
    let [ubatch_a, ubatch_b] = [&case.a, &case.b].map(|run| run.side.knobs.count(Knob::Ubatch));
    edit_alike(case, |run| {
        let batching = run.batching();
        let knobs = &mut run.side.knobs;
        let batch = if batching.batch >= old { batching.sequences * chunk } else { scaled(batching.batch).min(chunk) };
        knobs.set(Knob::Chunk, chunk);
        knobs.set(Knob::Batch, batch);
        match (follow, knobs.count(Knob::Ubatch)) {
            (Follow::Ubatch(_), own) if own < ubatch_a.max(ubatch_b) => knobs.set(Knob::Ubatch, 1),
            (Follow::Ubatch(size), _) => knobs.set(Knob::Ubatch, size),
            (Follow::Scale, Some(own)) if knobs.is_set(Knob::Ubatch) || own < batching.batch => {
                knobs.set(Knob::Ubatch, scaled(own))
            }
            _ => {}
        }
        run.route.resize(scaled, chunk, batch);
    })
}

pub fn shorter_chunks(shrinker: &mut Shrinker) -> Result<()> {
    let (start, focus) = (shrinker.best.clone(), shrinker.focus);
    let known = start.chunk_tokens();
    if known <= 3 {
        return Ok(());
    }
    let ends = shrinker.oracle.token_ends(&start.a)?;
    let is_flaky = shrinker.rate.is_flaky();
    let two_texts = start.a.text != start.b.text;
    shrinker.descend(3, known, |best, chunk| {
        let mut candidates = vec![resized(best, chunk, Follow::Stay)];
        // A fault that needs certain tokens moves with them. The last scored position is the last but one.
        let window_end = if two_texts { Some(known as usize) } else { focus.map(|focus| focus + 2) };
        let skipped = window_end.map_or(0, |end| end.saturating_sub(chunk as usize));
        // Each miss of a flaky fault costs many runs, and a token that is needed shows in the shortest chunks.
        if !is_flaky || chunk <= 8 {
            candidates.push(skipping(&resized(&start, chunk, Follow::Stay), &ends, skipped));
        }
        candidates.push(resized(best, chunk, Follow::Scale));
        // Small ubatches are slow, and a fault that needs them shows in a short chunk.
        let splits = |run: &Run| run.batching().ubatch < run.batching().largest_call();
        if chunk <= 300 && best.runs().any(splits) {
            candidates.extend([2, (chunk / 2).max(1), 1].map(|size| resized(best, chunk, Follow::Ubatch(size))));
        }
        candidates
    })
}

pub fn fewer_sequences(shrinker: &mut Shrinker) -> Result<()> {
    let known = shrinker.best.runs().map(|run| run.batching().sequences).max().unwrap_or(1);
    shrinker.descend(1, known, |best, most| {
        let limited = |run: &mut Run| {
            let batching = run.batching();
            run.side.knobs.set(Knob::Batch, batching.batch.min(most * batching.chunk));
        };
        vec![best.edited(limited)]
    })
}

/// The case with a longer chunk and more text, in which a faint fault may stand out.
pub fn lengthened(case: &Case, chunk: u32) -> Option<Case> {
    let mut longer = resized(case, chunk, Follow::Stay).edited(|run| {
        let filler = plain_text(8 * run.batching().tokens() as usize);
        run.text = [&run.text[..], b" ", &filler].concat().into();
    });
    rules::align(&mut longer).then_some(longer)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::{Expect, Model, Relation, Side};

    #[test]
    fn skipping_into_a_character_keeps_later_tokens_in_their_places() {
        let run = Run::new(Model::File("model".into()), Side::default(), "😀x".into());
        let case = Case { a: run.clone(), b: run, relation: Relation::Repeat, expect: Expect::Identical };
        let skipped = [0, 2, 3, 4].map(|tokens| skipping(&case, &[1, 2, 3, 4, 5], tokens).a.text);
        assert_eq!(skipped, ["😀x", " a ax", " ax", "x"].map(Text::from));
    }
}
