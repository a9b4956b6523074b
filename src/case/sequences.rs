//! A model of what each sequence of a context holds. It knows which steps are legal, turns them into llama.h's calls,
//! and names each row of logits by the tokens that it should have seen.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Batching, Draft, Step};

/// Some models change their attention at position 8,192, so a shift across that is no longer harmless.
pub const MAX_SHIFTED_POSITION: u32 = 8000;
/// llama.cpp's own limit.
const MAX_SEQUENCES: u32 = 256;

/// One call of llama.h. Its positions are llama.cpp's, which a shift moves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Call {
    Decode(Vec<Span>),
    /// If llama.cpp refuses, [`Sequences::refill`] stands in for it.
    Remove {
        sequence: u32,
        from: u32,
    },
    Copy {
        from: u32,
        to: u32,
    },
    Save {
        sequence: u32,
    },
    Clear,
    Restore {
        sequence: u32,
    },
    Shift {
        sequence: u32,
        by: i32,
    },
}

/// Neighbouring tokens of one sequence in a decode call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    pub sequence: u32,
    /// Counted from the start of the chunk.
    pub positions: Range<u32>,
    /// The position that llama.cpp gives to the sequence's first token.
    pub start: u32,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Text,
    /// Text that is decoded a second time, whose logits have been taken already.
    Repeated,
    Draft,
}

/// A sequence holds the start of the chunk's text, and then perhaps a draft.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    pub start: u32,
    pub text: u32,
    pub draft: u32,
}

impl Held {
    pub fn end(self) -> u32 {
        self.text + self.draft
    }
}

#[derive(Clone, Debug)]
pub struct Sequences {
    batching: Batching,
    /// Where the memory can't shift, those steps are left out.
    can_shift: bool,
    held: Vec<Held>,
    saved: Option<Held>,
    /// Positions whose logits have been asked for.
    reached: u32,
}

impl Sequences {
    /// An empty context, at the start of a chunk.
    pub fn new(batching: Batching, can_shift: bool) -> Sequences {
        Sequences { batching, can_shift, held: Vec::new(), saved: None, reached: 0 }
    }

    pub fn held(&self, sequence: u32) -> Held {
        self.held.get(sequence as usize).copied().unwrap_or_default()
    }

    /// Whether every position of the chunk has been decoded.
    pub fn is_complete(&self) -> bool {
        self.reached == self.batching.chunk
    }

    /// The calls that the step makes, or `None` if it is illegal here.
    pub fn apply(&mut self, step: &Step) -> Option<Vec<Call>> {
        // llama.cpp wants room in a batch for a token of each sequence.
        (step.last_sequence() < MAX_SEQUENCES.min(self.batching.batch)).then_some(())?;
        self.held.resize(self.held.len().max(step.last_sequence() as usize + 1), Held::default());
        let call = match *step {
            Step::Decode { sequence, to, ref calls, beside } => return self.decode(sequence, to, calls, beside),
            Step::Draft(Draft { sequence, tokens }) => {
                let room = self.batching.chunk - self.held(sequence).end();
                let span = self.extend(sequence, tokens, Content::Draft).filter(|_| (1..=room).contains(&tokens))?;
                return Some(self.in_batches(span));
            }
            Step::Remove { sequence, from } => {
                let held = &mut self.held[sequence as usize];
                let from = Some(from.unwrap_or(held.text)).filter(|from| *from < held.end())?;
                (held.text, held.draft) = (held.text.min(from), from.saturating_sub(held.text));
                Call::Remove { sequence, from: held.start + from }
            }
            Step::Copy { from, to } => self.fill(to, self.held(from)).map(|()| Call::Copy { from, to })?,
            Step::Save { sequence } => {
                self.saved = Some(self.held(sequence)).filter(|held| held.end() > 0);
                self.saved.map(|_| Call::Save { sequence })?
            }
            Step::Clear => {
                self.held.clear();
                Call::Clear
            }
            Step::Restore { sequence } => self.fill(sequence, self.saved?).map(|()| Call::Restore { sequence })?,
            Step::Shift { sequence, to } => {
                let old = self.held(sequence);
                let new = Held { start: if self.can_shift { to } else { 0 }, ..old };
                self.held[sequence as usize] = Some(new).filter(is_harmless)?;
                if old.end() == 0 || new == old {
                    return Some(Vec::new());
                }
                Call::Shift { sequence, by: new.start as i32 - old.start as i32 }
            }
        };
        Some(vec![call])
    }

    /// Clears the memory and decodes again all that it should hold, as a caller must when a removal is refused.
    pub fn refill(&self) -> Vec<Call> {
        let spans = (0..).zip(&self.held).flat_map(|(sequence, held)| {
            [(0..held.text, Content::Repeated), (held.text..held.end(), Content::Draft)]
                .map(|(positions, content)| Span { sequence, positions, start: held.start, content })
        });
        [Call::Clear].into_iter().chain(spans.flat_map(|span| self.in_batches(span))).collect()
    }

    fn decode(&mut self, sequence: u32, to: Option<u32>, sizes: &[u32], beside: Option<Draft>) -> Option<Vec<Call>> {
        let Batching { chunk, batch, .. } = self.batching;
        let (to, held) = (to.unwrap_or(chunk), self.held(sequence));
        let room = batch.checked_sub(beside.map_or(0, |draft| draft.tokens)).filter(|room| *room > 0)?;
        let is_legal = held.draft == 0
            && (held.text + 1..=chunk).contains(&to)
            && sizes.iter().all(|size| (1..=room).contains(size))
            && beside.is_none_or(|draft| draft.tokens > 0 && draft.sequence != sequence);
        let (mut calls, mut sizes) = (is_legal.then(Vec::new)?, sizes.iter().copied().cycle());
        while self.held(sequence).text < to {
            let size = sizes.next().unwrap_or(room).min(to - self.held(sequence).text);
            let mut spans = Vec::new();
            if let Some(draft) = beside {
                spans.push(self.extend(draft.sequence, draft.tokens, Content::Draft)?);
            }
            spans.push(self.extend(sequence, size, Content::Text)?);
            calls.push(Call::Decode(spans));
        }
        self.reached = self.reached.max(to);
        Some(calls)
    }

    /// Adds tokens to a sequence, as far as the chunk goes.
    fn extend(&mut self, sequence: u32, tokens: u32, content: Content) -> Option<Span> {
        let held = &mut self.held[sequence as usize];
        let from = held.end();
        *if content == Content::Draft { &mut held.draft } else { &mut held.text } +=
            tokens.min(self.batching.chunk - from);
        is_harmless(held).then_some(Span { sequence, positions: from..held.end(), start: held.start, content })
    }

    fn fill(&mut self, sequence: u32, with: Held) -> Option<()> {
        let held = &mut self.held[sequence as usize];
        (held.end() == 0 && with.end() > 0).then(|| *held = with)
    }

    fn in_batches(&self, span: Span) -> Vec<Call> {
        let call = |from: u32| {
            let positions = from..span.positions.end.min(from + self.batching.batch);
            Call::Decode(vec![Span { positions, ..span }])
        };
        span.positions.clone().step_by(self.batching.batch as usize).map(call).collect()
    }
}

fn is_harmless(held: &Held) -> bool {
    held.start == 0 || held.start.saturating_add(held.end()) <= MAX_SHIFTED_POSITION
}

/// A name for each scored row, which is equal where two rows should have seen the same tokens. On any legal route,
/// those are the tokens of the row's chunk up to its own.
pub fn row_names(tokens: &[i32], batching: Batching) -> Vec<u64> {
    let names = tokens.chunks(batching.chunk as usize).take(batching.chunks_in(tokens.len())).flat_map(|chunk| {
        let seen = chunk.iter().scan(0, |name, token| {
            *name = xxh3_64_with_seed(&token.to_le_bytes(), *name);
            Some(*name)
        });
        seen.skip(batching.first_scored() as usize).take(batching.scored_per_chunk() as usize)
    });
    names.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::case::{Knob, Knobs};

    fn batching() -> Batching {
        Knobs::default().with(Knob::Chunk, 6).with(Knob::Batch, 4).batching()
    }

    #[test]
    fn rows_have_one_name_for_as_long_as_their_chunks_agree() {
        let one = row_names(&[1, 2, 3, 4, 5, 6, 1, 2, 3, 4, 5, 6], batching());
        let other = row_names(&[1, 2, 3, 4, 9, 6, 9, 2, 3, 4, 5, 6, 7], batching());
        assert_eq!(Vec::from_iter(one.iter().zip(&other).map(|(a, b)| a == b)), [true, false, false, false]);
    }

    #[test]
    fn a_step_that_llama_cpp_would_not_allow_or_that_would_change_the_answer_is_illegal() {
        let draft = |tokens| Step::Draft(Draft { sequence: 0, tokens });
        for mut steps in [
            vec![draft(1), Step::decode(0, None)],
            vec![draft(5)],
            vec![Step::decode(0, Some(2))],
            vec![Step::decode(4, None)],
            vec![Step::Remove { sequence: 0, from: None }],
            vec![Step::Copy { from: 1, to: 2 }],
            vec![Step::decode(1, Some(1)), Step::Copy { from: 0, to: 1 }],
            vec![Step::Restore { sequence: 1 }],
            vec![Step::Shift { sequence: 0, to: MAX_SHIFTED_POSITION - 1 }],
        ] {
            let (mut sequences, last) = (Sequences::new(batching(), true), steps.pop().unwrap());
            assert!([Step::decode(0, Some(2))].iter().chain(&steps).all(|step| sequences.apply(step).is_some()));
            assert_eq!(sequences.apply(&last), None, "{last}");
        }
    }
}
