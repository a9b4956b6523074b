//! A model of what each sequence of a context holds. It knows which steps are legal, turns them into llama.h's calls,
//! and names each row of logits by the tokens that it should have seen.

use std::collections::BTreeSet;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::liberty::{Liberties, Liberty};
use super::{Batching, Call, Content, ContextCall, Draft, Idle, Mode, Outputs, Part, Span, State, Step};

/// Some models change their attention at position 8,192, so a shift across that is no longer harmless.
pub const MAX_SHIFTED_POSITION: u32 = 8000;
/// llama.cpp's own limit.
const MAX_SEQUENCES: u32 = 256;

/// A sequence holds the start of the chunk's text, and then perhaps a draft.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    pub start: u32,
    pub text: u32,
    pub draft: u32,
    /// Equal in a sequence and its copies, which may share cells.
    origin: u32,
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
    origins: u32,
    saved: Option<Held>,
    saved_whole: Option<Vec<Held>>,
    /// What each sequence held then, and whether it is on the device.
    checkpoints: Vec<Option<(Held, bool)>>,
    mode: Mode,
    /// That in which the text is decoded, once any is.
    text_mode: Option<Mode>,
    /// How often the logits of each position in the chunk's second half have been taken.
    takes: Vec<u32>,
    liberties: Liberties,
}

impl Sequences {
    /// An empty context, at the start of a chunk.
    pub fn new(batching: Batching, can_shift: bool) -> Sequences {
        Sequences {
            batching,
            can_shift,
            held: Vec::new(),
            origins: 0,
            saved: None,
            saved_whole: None,
            checkpoints: Vec::new(),
            mode: Mode::default(),
            text_mode: None,
            liberties: Liberties::default(),
            takes: vec![0; (batching.chunk - batching.first_scored()) as usize],
        }
    }

    pub fn with_snapshots(self, snapshots: u32) -> Sequences {
        Sequences { liberties: Liberties::new(snapshots), ..self }
    }

    pub fn liberties(&self) -> &BTreeSet<Liberty> {
        &self.liberties.taken
    }

    pub fn held(&self, sequence: u32) -> Held {
        self.held.get(sequence as usize).copied().unwrap_or_default()
    }

    /// The first position whose logits are still wanted.
    pub fn first_untaken(&self) -> Option<u32> {
        self.takes.iter().position(|takes| *takes == 0).map(|index| self.batching.first_scored() + index as u32)
    }

    pub fn most_takes(&self) -> u32 {
        self.takes[..self.batching.scored_per_chunk() as usize].iter().copied().max().unwrap_or(0)
    }

    /// The steps that must come before any more text.
    pub fn switches_for_text(&self) -> Vec<Step> {
        self.mode.switches_to(self.text_mode.unwrap_or(self.mode))
    }

    /// The calls that the step makes, or `None` if it is illegal here, which leaves everything as it was.
    pub fn apply(&mut self, step: &Step) -> Option<Vec<Call>> {
        let mut after = self.clone();
        let calls = after.take(step)?;
        for span in calls.iter().flat_map(Call::spans).filter(|span| span.content == Content::Text) {
            let scored = span.positions.clone().filter_map(|at| at.checked_sub(self.batching.first_scored()));
            scored.for_each(|index| after.takes[index as usize] += 1);
        }
        let [before, now] = [&*self, &after].map(|context| context.held(step.last_sequence()).end());
        after.liberties.note(step, &calls, if now > 0 { before.saturating_sub(now) } else { 0 });
        *self = after;
        Some(calls)
    }

    /// Drops a sequence and decodes again what it should hold, as a caller must when a removal is declined.
    pub fn refill(&self, sequence: u32) -> Vec<Call> {
        let held = self.held(sequence);
        let spans = [(0..held.text, Content::Prompt), (held.text..held.end(), Content::Draft)]
            .map(|(positions, content)| Span { sequence, positions, start: held.start, content });
        let (mut calls, mut interim) = (vec![Call::Context(ContextCall::Drop { sequence })], self.clone());
        calls.extend(interim.switch_to(self.text_mode.unwrap_or(self.mode)));
        calls.extend(spans.into_iter().flat_map(|span| self.in_batches(span)));
        calls.extend(interim.switch_to(self.mode));
        calls
    }

    /// The calls that leave the context as the next chunk expects it.
    pub fn close(&mut self) -> Vec<Call> {
        self.switch_to(Mode::default())
    }

    fn switch_to(&mut self, mode: Mode) -> Vec<Call> {
        self.mode.switches_to(mode).iter().filter_map(|step| self.take(step)).flatten().collect()
    }

    fn take(&mut self, step: &Step) -> Option<Vec<Call>> {
        // llama.cpp wants room in a batch for a token of each sequence.
        let last = Some(step.last_sequence()).filter(|last| *last < MAX_SEQUENCES.min(self.batching.batch))?;
        let count = self.held.len().max(last as usize + 1);
        self.held.resize(count, Held::default());
        self.checkpoints.resize(count, None);
        let call = match *step {
            Step::Decode { sequence, to, ref calls, beside } => return self.decode(sequence, to, calls, beside),
            Step::Draft(draft) => return self.draft(draft).map(|span| self.in_batches(span)),
            Step::Batch { ref parts, rounds, mixed, outputs } => return self.batch(parts, rounds, mixed, outputs),
            Step::Cut { draft, to } => return self.cut(draft, to),
            Step::Remove { sequence, from } => {
                let held = self.held(sequence);
                self.truncate(sequence, Some(from.unwrap_or(held.text)).filter(|from| *from < held.end())?)
            }
            Step::Keep { sequence } => {
                let others = Vec::from_iter(self.live().filter(|other| *other != sequence));
                (!others.is_empty()).then_some(())?;
                others.into_iter().for_each(|other| _ = self.truncate(other, 0));
                ContextCall::Keep { sequence }
            }
            Step::Copy { from, to } => {
                (self.held(to).end() == 0 && self.held(from).end() > 0).then_some(())?;
                self.held[to as usize] = self.held(from);
                ContextCall::Copy { from, to }
            }
            Step::Save { sequence } => {
                self.saved = Some(Some(self.held(sequence)).filter(|held| held.end() > 0)?);
                ContextCall::Save(State::Sequence(sequence))
            }
            Step::Restore { sequence } => {
                self.origins += 1;
                self.held[sequence as usize] = Held { origin: self.origins, ..self.saved? };
                self.checkpoints[sequence as usize] = None;
                ContextCall::Restore(State::Sequence(sequence))
            }
            Step::Clear | Step::Forget => {
                (self.held, self.checkpoints) = Default::default();
                if *step == Step::Clear { ContextCall::Clear } else { ContextCall::Forget }
            }
            Step::RemoveFromAll { from } => return self.remove_from_all(from),
            Step::Idle { call, sequence } => match (call, self.held(sequence).end()) {
                (Idle::RemoveNothing, end) => self.truncate(sequence, end),
                (Idle::CopyToItself, _) => ContextCall::Copy { from: sequence, to: sequence },
                (Idle::ShiftByZero, _) if !self.can_shift => return Some(Vec::new()),
                (Idle::ShiftByZero, _) => ContextCall::Shift { sequence, by: 0 },
                (Idle::ReloadEmpty, end) => (end == 0).then_some(ContextCall::ReloadEmpty { sequence })?,
                (Idle::InvalidBatches, _) => ContextCall::InvalidBatches,
            },
            Step::SaveAll => {
                self.live().next()?;
                self.saved_whole = Some(self.held.clone());
                ContextCall::Save(State::Whole)
            }
            Step::RestoreAll => {
                (self.held, self.checkpoints) = (self.saved_whole.clone()?, Vec::new());
                ContextCall::Restore(State::Whole)
            }
            Step::Checkpoint { sequence, on_device } => {
                let held = Some(self.held(sequence)).filter(|held| held.end() > 0)?;
                self.checkpoints[sequence as usize] = Some((held, on_device));
                ContextCall::Save(State::Checkpoint { sequence, on_device })
            }
            Step::Rollback { sequence } => {
                let (then, on_device) = self.checkpoints[sequence as usize]?;
                let restore = ContextCall::Restore(State::Checkpoint { sequence, on_device });
                return Some([restore, self.truncate(sequence, then.end())].map(Call::Context).into());
            }
            Step::Shift { sequence, to } => return self.shift(sequence, to),
            Step::Abort { draft, after } => {
                let end = self.held(draft.sequence).end();
                let span = self.draft(draft).filter(|_| draft.tokens <= self.batching.batch && after > 0)?;
                return Some(vec![Call::Abort { span, after }, Call::Context(self.truncate(draft.sequence, end))]);
            }
            Step::Overfill { sequence } => {
                (self.held(sequence).end() == 0).then_some(())?;
                let one_more = |sequence| self.clone().draft(Draft { sequence, tokens: 1 });
                let beside = self.live().filter_map(one_more).collect();
                return Some(vec![Call::Overfill { sequence, beside }, Call::Context(ContextCall::Drop { sequence })]);
            }
            Step::Embeddings { on } => {
                (std::mem::replace(&mut self.mode.embeddings, on) != on).then_some(ContextCall::Embeddings(on))?
            }
            Step::Adapter { on } => {
                (std::mem::replace(&mut self.mode.adapter, on) != on).then_some(ContextCall::Adapter(on))?
            }
        };
        Some(vec![Call::Context(call)])
    }

    fn live(&self) -> impl Iterator<Item = u32> {
        (0..self.held.len() as u32).filter(|sequence| self.held(*sequence).end() > 0)
    }

    fn truncate(&mut self, sequence: u32, from: u32) -> ContextCall {
        let held = &mut self.held[sequence as usize];
        (held.text, held.draft) = (held.text.min(from), from.saturating_sub(held.text));
        self.checkpoints[sequence as usize].take_if(|(then, _)| then.end() > from);
        if from == 0 {
            ContextCall::Drop { sequence }
        } else {
            ContextCall::Remove { sequence, from: held.start + from }
        }
    }

    fn remove_from_all(&mut self, from: u32) -> Option<Vec<Call>> {
        let longer = Vec::from_iter(self.live().filter(|sequence| self.held(*sequence).end() > from));
        (!longer.is_empty() && self.live().all(|sequence| self.held(sequence).start == 0)).then_some(())?;
        let each = longer.into_iter().map(|sequence| self.truncate(sequence, from));
        Some([ContextCall::RemoveFromAll { from }].into_iter().chain(each).map(Call::Context).collect())
    }

    fn shift(&mut self, sequence: u32, to: u32) -> Option<Vec<Call>> {
        let old = self.held(sequence);
        // A cell has one position, so a shift moves it for every sequence that shares it.
        let shares = |other| other != sequence && self.held(other).origin == old.origin;
        (old.end() == 0 || !self.live().any(shares)).then_some(())?;
        let new = Held { start: if self.can_shift { to } else { 0 }, ..old };
        self.held[sequence as usize] = Some(new).filter(is_harmless)?;
        self.checkpoints[sequence as usize] = None;
        let call = Call::Context(ContextCall::Shift { sequence, by: new.start as i32 - old.start as i32 });
        Some(Vec::from_iter((old.end() > 0 && new != old).then_some(call)))
    }

    fn cut(&mut self, draft: Draft, to: u32) -> Option<Vec<Call>> {
        let (sequence, held) = (draft.sequence, self.held(draft.sequence));
        let end = to.checked_add(draft.tokens).filter(|end| *end <= self.batching.chunk && held.draft == 0)?;
        (to > held.text && held.start + end <= MAX_SHIFTED_POSITION).then_some(())?;
        let buried = self.clone().draft(draft)?;
        let text = self.extend(sequence, to - held.text, Content::Prompt)?;
        if !self.can_shift {
            return Some(self.in_batches(text));
        }
        let range = held.start + held.text..held.start + buried.positions.end;
        let spans = [buried, Span { start: held.start + draft.tokens, ..text }];
        let cut = Call::Context(ContextCall::Cut { sequence, range, end: held.start + end });
        Some(spans.into_iter().flat_map(|span| self.in_batches(span)).chain([cut]).collect())
    }

    fn draft(&mut self, Draft { sequence, tokens }: Draft) -> Option<Span> {
        let room = self.batching.chunk - self.held(sequence).end();
        self.extend(sequence, tokens, Content::Draft).filter(|_| (1..=room).contains(&tokens))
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
        Some(calls)
    }

    fn batch(&mut self, parts: &[Part], rounds: u32, mixed: bool, outputs: Outputs) -> Option<Vec<Call>> {
        let tokens: u64 = parts.iter().map(|part| u64::from(part.text) + u64::from(part.draft)).sum();
        let is_first = |(index, part): (usize, &Part)| parts[..index].iter().all(|it| it.sequence != part.sequence);
        (tokens <= self.batching.batch.into() && parts.len() <= self.held.len()).then_some(())?;
        parts.iter().enumerate().all(is_first).then_some(())?;
        (parts.iter().all(|part| part.text == 0) || self.admits_text()).then_some(())?;
        let mut calls = Vec::new();
        for _ in 0..rounds {
            let mut shares: Vec<Vec<Span>> = Vec::new();
            for &Part { sequence, text, draft } in parts {
                let mut spans = Vec::new();
                if text > 0 && self.held(sequence).draft == 0 {
                    spans = with_outputs(self.extend(sequence, text, Content::Text)?, outputs);
                }
                spans.push(self.extend(sequence, draft, Content::Draft)?);
                shares.push(spans.into_iter().filter(|span| !span.positions.is_empty()).collect());
            }
            if shares.iter().all(Vec::is_empty) {
                break;
            }
            calls.push(Call::Decode(if mixed { in_turns(shares) } else { shares.concat() }));
        }
        Some(calls).filter(|calls| !calls.is_empty())
    }

    fn admits_text(&mut self) -> bool {
        *self.text_mode.get_or_insert(self.mode) == self.mode
    }

    /// Adds tokens to a sequence, as far as the chunk goes.
    fn extend(&mut self, sequence: u32, tokens: u32, content: Content) -> Option<Span> {
        let is_draft = content == Content::Draft;
        (is_draft || self.admits_text()).then_some(())?;
        let held = &mut self.held[sequence as usize];
        let from = held.end();
        if from == 0 {
            self.origins += 1;
            held.origin = self.origins;
        }
        *if is_draft { &mut held.draft } else { &mut held.text } += tokens.min(self.batching.chunk - from);
        is_harmless(held).then_some(Span { sequence, positions: from..held.end(), start: held.start, content })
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

/// Parts a span of text into those tokens that ask for logits and those that don't.
fn with_outputs(span: Span, outputs: Outputs) -> Vec<Span> {
    let (from, to) = (span.positions.start, span.positions.end);
    let ends = match outputs {
        Outputs::All => return vec![span],
        Outputs::Last => vec![to],
        Outputs::Few => vec![from.midpoint(to), to],
    };
    let pieces = [from].into_iter().chain(ends.clone()).zip(ends).filter(|(from, to)| from < to);
    let pieces = pieces.flat_map(|(from, to)| [(from..to - 1, Content::Prompt), (to - 1..to, Content::Text)]);
    pieces.map(|(positions, content)| Span { positions, content, ..span }).collect()
}

/// A token of each share, round and round.
fn in_turns(shares: Vec<Vec<Span>>) -> Vec<Span> {
    let singly = |span: Span| span.positions.clone().map(move |at| Span { positions: at..at + 1, ..span });
    let mut tokens =
        Vec::from_iter(shares.into_iter().flat_map(|share| share.into_iter().flat_map(singly).enumerate()));
    tokens.sort_by_key(|(turn, _)| *turn);
    tokens.into_iter().map(|(_, span)| span).collect()
}

/// A name for each scored row, which is equal where two rows should have seen the same tokens. On any legal route,
/// those are the tokens of the row's chunk up to its own. Each mode has its own answers.
pub fn row_names(tokens: &[i32], batching: Batching, mode: Mode) -> Vec<u64> {
    let names = tokens.chunks(batching.chunk as usize).take(batching.chunks_in(tokens.len())).flat_map(|chunk| {
        let seen = chunk.iter().scan(u64::from(mode.adapter) + 2 * u64::from(mode.embeddings), |name, token| {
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
        let one = row_names(&[1, 2, 3, 4, 5, 6, 1, 2, 3, 4, 5, 6], batching(), Mode::default());
        let other = row_names(&[1, 2, 3, 4, 9, 6, 9, 2, 3, 4, 5, 6, 7], batching(), Mode::default());
        assert_eq!(Vec::from_iter(one.iter().zip(&other).map(|(a, b)| a == b)), [true, false, false, false]);
        assert_ne!(one[..2], row_names(&[1, 2, 3, 4, 5, 6], batching(), Mode { adapter: true, embeddings: false }));
    }

    #[test]
    fn a_step_that_llama_cpp_would_not_allow_or_that_would_change_the_answer_is_illegal() {
        let draft = |tokens| Step::Draft(Draft { sequence: 0, tokens });
        let batch = |parts: &[(u32, u32)]| Step::Batch {
            parts: parts.iter().map(|&(sequence, text)| Part { sequence, text, draft: 0 }).collect(),
            rounds: 1,
            mixed: false,
            outputs: Outputs::All,
        };
        let (checkpoint, rollback) =
            (Step::Checkpoint { sequence: 0, on_device: false }, Step::Rollback { sequence: 0 });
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
            vec![Step::Copy { from: 0, to: 1 }, Step::Shift { sequence: 1, to: 3 }],
            vec![batch(&[(0, 3), (1, 2)])],
            vec![batch(&[(1, 1), (1, 1)])],
            vec![checkpoint.clone(), Step::Remove { sequence: 0, from: Some(1) }, rollback.clone()],
            vec![checkpoint, Step::Shift { sequence: 0, to: 1 }, rollback],
            vec![Step::Adapter { on: true }, draft(1), Step::decode(1, None)],
            vec![Step::Overfill { sequence: 0 }],
            vec![Step::Idle { call: Idle::ReloadEmpty, sequence: 0 }],
            vec![Step::Shift { sequence: 0, to: 3 }, Step::RemoveFromAll { from: 1 }],
            vec![Step::Cut { draft: Draft { sequence: 0, tokens: 2 }, to: 5 }],
        ] {
            let (mut sequences, last) = (Sequences::new(batching(), true), steps.pop().unwrap());
            assert!([Step::decode(0, Some(2))].iter().chain(&steps).all(|step| sequences.apply(step).is_some()));
            assert_eq!(sequences.apply(&last), None, "{last}");
        }
    }
}
