//! Feeds a text's chunks to a context, as llama-perplexity does or by the steps of a route.

use std::ops::Range;

use crate::case::{Batching, Call, Content, Route, Sequences, Span, Step};

/// One token of a decode call. The adapter reads this layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Entry {
    pub token: i32,
    pub position: i32,
    pub sequence: i32,
    pub wants_logits: bool,
}

/// The part of a llama.cpp context that routes use. An error is a refusal that llama.cpp's rules don't call for.
pub trait Llama {
    fn clear(&mut self);
    fn decode(&mut self, entries: &[Entry]) -> Result<(), String>;
    /// The logits of an entry of the last call.
    fn logits(&mut self, entry: usize) -> Result<&[f32], String>;
    /// Removes a sequence's positions from `from` on, and says whether decoding can go on from there.
    fn remove(&mut self, sequence: i32, from: i32) -> bool;
    fn copy(&mut self, from: i32, to: i32);
    fn save(&mut self, sequence: i32) -> Result<(), String>;
    /// Loads the state that was saved last.
    fn restore(&mut self, sequence: i32) -> Result<(), String>;
    fn can_shift(&mut self) -> bool;
    fn shift(&mut self, sequence: i32, by: i32);
}

/// Receives each scored row, and again if a route goes back over it: its index among all the scored rows, its logits, and the token that came next.
type Sink<'a> = dyn FnMut(usize, &[f32], i32) -> Result<(), String> + 'a;

/// Decodes every chunk. Where the vocabulary adds a `bos`, it replaces each chunk's first token. Returns what
/// llama.cpp declined to do, where a route had to get round that.
pub fn evaluate(
    llama: &mut dyn Llama,
    tokens: &[i32],
    bos: Option<i32>,
    batching: Batching,
    route: &Route,
    sink: &mut Sink,
) -> Result<Option<&'static str>, String> {
    let chunks = batching.chunks_in(tokens.len());
    let together = if route.is_plain() { batching.sequences as usize } else { 1 };
    let mut feeder =
        Feeder { llama, tokens, bos, batching, sink, entries: Vec::new(), scored: Vec::new(), declined: None };
    for first in (0..chunks).step_by(together) {
        feeder.llama.clear();
        match route.is_plain() {
            true => feeder.feed_together(first..chunks.min(first + together))?,
            false => feeder.take_steps(first, &route.steps)?,
        }
    }
    Ok(feeder.declined)
}

struct Feeder<'a, 'b> {
    llama: &'a mut dyn Llama,
    tokens: &'a [i32],
    bos: Option<i32>,
    batching: Batching,
    sink: &'a mut Sink<'b>,
    entries: Vec<Entry>,
    /// For the call being built: the entry, chunk and position of each row to score.
    scored: Vec<(usize, usize, u32)>,
    declined: Option<&'static str>,
}

impl Feeder<'_, '_> {
    fn feed_together(&mut self, chunks: Range<usize>) -> Result<(), String> {
        let Batching { chunk: end, batch, .. } = self.batching;
        (0..end).step_by(batch as usize).try_for_each(|from| {
            for (sequence, chunk) in (0..).zip(chunks.clone()) {
                let positions = from..end.min(from + batch);
                self.add(chunk, Span { sequence, positions, start: 0, content: Content::Text });
            }
            self.decode()
        })
    }

    fn take_steps(&mut self, chunk: usize, steps: &[Step]) -> Result<(), String> {
        let can_shift = self.llama.can_shift();
        if !can_shift && steps.iter().any(|step| matches!(step, Step::Shift { .. })) {
            self.declined = Some("the model's memory can't shift");
        }
        let mut sequences = Sequences::new(self.batching, can_shift);
        steps.iter().try_for_each(|step| {
            let calls = sequences.apply(step).ok_or_else(|| format!("the step \"{step}\" is illegal here"))?;
            self.make_calls(chunk, calls, &sequences)
        })
    }

    /// `sequences` is what the context should hold afterwards.
    fn make_calls(&mut self, chunk: usize, calls: Vec<Call>, sequences: &Sequences) -> Result<(), String> {
        for call in calls {
            match call {
                Call::Decode(spans) => {
                    spans.into_iter().for_each(|span| self.add(chunk, span));
                    self.decode()?;
                }
                Call::Remove { sequence, from } => {
                    if !self.llama.remove(sequence as i32, from as i32) {
                        // The refusal is put to the test all the same, so this counts as run.
                        self.make_calls(chunk, sequences.refill(), sequences)?;
                    }
                }
                Call::Copy { from, to } => self.llama.copy(from as i32, to as i32),
                Call::Save { sequence } => self.llama.save(sequence as i32)?,
                Call::Clear => self.llama.clear(),
                Call::Restore { sequence } => self.llama.restore(sequence as i32)?,
                Call::Shift { sequence, by } => self.llama.shift(sequence as i32, by),
            }
        }
        Ok(())
    }

    fn token(&self, chunk: usize, position: u32) -> i32 {
        let own = self.tokens[chunk * self.batching.chunk as usize + position as usize];
        self.bos.filter(|_| position == 0).unwrap_or(own)
    }

    fn add(&mut self, chunk: usize, Span { sequence, positions, start, content }: Span) {
        let (last, is_draft) = (self.batching.chunk - 1, content == Content::Draft);
        for position in positions {
            // The stock tool asks for the last position's logits too, and the shape of a batch changes its bits.
            let wants_logits = !is_draft && position >= self.batching.first_scored();
            if wants_logits && content == Content::Text && position < last {
                self.scored.push((self.entries.len(), chunk, position));
            }
            self.entries.push(Entry {
                token: self.token(chunk, if is_draft { last - position } else { position }),
                position: (start + position) as i32,
                sequence: sequence as i32,
                wants_logits,
            });
        }
    }

    fn decode(&mut self) -> Result<(), String> {
        self.llama.decode(&self.entries)?;
        for &(entry, chunk, position) in &self.scored {
            let Batching { chunk: length, .. } = self.batching;
            let row = chunk * self.batching.scored_per_chunk() as usize + (position - length / 2) as usize;
            let next = self.token(chunk, position + 1);
            (self.sink)(row, self.llama.logits(entry)?, next)?;
        }
        self.entries.clear();
        self.scored.clear();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::case::{Draft, Knob, Knobs, Pattern};

    /// A model whose logits are the tokens and positions that its sequence holds.
    #[derive(Default)]
    struct Echo {
        memory: BTreeMap<i32, Vec<(i32, i32)>>,
        rows: Vec<Vec<f32>>,
        saved: Vec<(i32, i32)>,
        refuses: bool,
        calls: Vec<usize>,
    }

    impl Llama for Echo {
        fn clear(&mut self) {
            self.memory.clear();
        }

        fn decode(&mut self, entries: &[Entry]) -> Result<(), String> {
            self.calls.push(entries.len());
            self.rows.clear();
            for entry in entries {
                let held = self.memory.entry(entry.sequence).or_default();
                assert!(held.last().is_none_or(|last| last.1 + 1 == entry.position), "positions must be consecutive");
                held.push((entry.token, entry.position));
                self.rows.push(held.iter().map(|(token, at)| (token * 100 + entry.position - at) as f32).collect());
            }
            Ok(())
        }

        fn logits(&mut self, entry: usize) -> Result<&[f32], String> {
            Ok(&self.rows[entry])
        }

        fn remove(&mut self, sequence: i32, from: i32) -> bool {
            self.memory.entry(sequence).or_default().retain(|(_, at)| self.refuses || *at < from);
            !self.refuses
        }

        fn copy(&mut self, from: i32, to: i32) {
            self.memory.insert(to, self.memory[&from].clone());
        }

        fn save(&mut self, sequence: i32) -> Result<(), String> {
            self.saved = self.memory[&sequence].clone();
            Ok(())
        }

        fn restore(&mut self, sequence: i32) -> Result<(), String> {
            self.memory.insert(sequence, self.saved.clone());
            Ok(())
        }

        fn can_shift(&mut self) -> bool {
            !self.refuses
        }

        fn shift(&mut self, sequence: i32, by: i32) {
            assert!(!self.refuses);
            self.memory.entry(sequence).or_default().iter_mut().for_each(|(_, at)| *at += by);
        }
    }

    fn batching(batch: u32) -> Batching {
        Knobs::default().with(Knob::Chunk, 9).with(Knob::Batch, batch).batching()
    }

    fn rows(echo: &mut Echo, batch: u32, route: &Route) -> BTreeMap<usize, (Vec<f32>, i32)> {
        let tokens: Vec<i32> = (1..=30).collect();
        let mut rows = BTreeMap::new();
        evaluate(echo, &tokens, Some(77), batching(batch), route, &mut |row, logits, next| {
            let earlier = rows.insert(row, (logits.to_vec(), next));
            assert!(earlier.is_none_or(|earlier| earlier == rows[&row]), "row {row} changed");
            Ok(())
        })
        .unwrap();
        rows
    }

    #[test]
    fn the_second_half_of_each_whole_chunk_is_scored_after_a_bos() {
        let mut echo = Echo::default();
        let rows = rows(&mut echo, 20, &Route::default());
        assert_eq!(echo.calls, [18, 9]);
        assert_eq!(rows.len(), 3 * 4);
        assert_eq!(rows[&4], (vec![7704.0, 1103.0, 1202.0, 1301.0, 1400.0], 15));
    }

    fn assert_gives_the_plain_answer(route: &Route) {
        assert!(route.fits(batching(4)), "{route}");
        for refuses in [false, true] {
            let mut echo = Echo { refuses, ..Echo::default() };
            assert_eq!(rows(&mut echo, 4, route), rows(&mut Echo::default(), 9, &Route::default()), "{route}");
            assert!(echo.calls.iter().all(|size| (1..=4).contains(size)), "{route}");
        }
    }

    #[test]
    fn every_named_route_gives_the_plain_answer_whether_or_not_llama_cpp_refuses() {
        (1..9).flat_map(Pattern::examples).for_each(|pattern| assert_gives_the_plain_answer(&pattern.into()));
    }

    fn any_step() -> impl Strategy<Value = Step> {
        (0..8, 0..3u32, 0..3u32, 0..10u32, 1..4u32).prop_map(|(kind, sequence, other, position, tokens)| match kind {
            0 => Step::decode(sequence, Some(position)),
            1 => Step::Decode {
                sequence,
                to: Some(position),
                calls: vec![1],
                beside: Some(Draft { sequence: other, tokens }),
            },
            2 => Step::Draft(Draft { sequence, tokens }),
            3 => Step::Remove { sequence, from: (other > 0).then_some(position) },
            4 => Step::Copy { from: sequence, to: other },
            5 if position == 0 => Step::Clear,
            5 => Step::Save { sequence },
            6 => Step::Restore { sequence },
            _ => Step::Shift { sequence, to: position },
        })
    }

    proptest! {
        #![proptest_config(crate::seeded_properties(512))]

        #[test]
        fn any_legal_steps_give_the_plain_answer_and_survive_their_json(mut steps in proptest::collection::vec(any_step(), 0..40)) {
            let mut sequences = Sequences::new(batching(4), true);
            let to_the_end = [Step::Remove { sequence: 0, from: None }, Step::decode(0, None)];
            steps.extend(to_the_end);
            steps.retain(|step| sequences.clone().apply(step).is_some() && sequences.apply(step).is_some());
            let route = Route { steps };
            assert_gives_the_plain_answer(&route);
            prop_assert_eq!(serde_json::from_value::<Route>(serde_json::to_value(&route).unwrap()).unwrap(), route);
        }
    }
}
