//! Feeds a text's chunks to a context, by the plain route or another.

use crate::case::{Batching, Route};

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
    /// Saves one sequence, clears the memory, and restores what was saved as another.
    fn save_and_restore(&mut self, from: i32, to: i32) -> Result<(), String>;
    fn can_shift(&mut self) -> bool;
    fn shift(&mut self, sequence: i32, by: i32);
}

/// Receives each scored row once: its index among all the scored rows, its logits, and the token that came next.
type Sink<'a> = dyn FnMut(usize, &[f32], i32) -> Result<(), String> + 'a;

/// Decodes every chunk. Where the vocabulary adds a `bos`, it replaces each chunk's first token.
pub fn evaluate(
    llama: &mut dyn Llama,
    tokens: &[i32],
    bos: Option<i32>,
    batching: Batching,
    route: &Route,
    sink: &mut Sink,
) -> Result<(), String> {
    let chunks = batching.chunks_in(tokens.len());
    let together = if *route == Route::Plain { batching.sequences as usize } else { 1 };
    let mut feeder = Feeder { llama, tokens, bos, batching, sink, entries: Vec::new(), scored: Vec::new() };
    for first in (0..chunks).step_by(together) {
        feeder.llama.clear();
        feeder.travel(route, first..chunks.min(first + together))?;
    }
    Ok(())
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
}

/// A stretch of one chunk, and where in the context it goes.
#[derive(Clone, Copy)]
struct Stretch {
    chunk: usize,
    from: u32,
    to: u32,
    sequence: i32,
    late: u32,
    /// Tokens from the chunk's far end, which stand for a rejected draft or another user's text.
    decoy: bool,
    score: bool,
}

impl Feeder<'_, '_> {
    fn travel(&mut self, route: &Route, group: std::ops::Range<usize>) -> Result<(), String> {
        let Batching { chunk: end, batch, .. } = self.batching;
        let whole = Stretch { chunk: group.start, from: 0, to: end, sequence: 0, late: 0, decoy: false, score: true };
        let part = |from: u32, to: u32| Stretch { from: from.min(end), to: to.min(end), ..whole };
        let decoy = |from, to| Stretch { decoy: true, score: false, ..part(from, to) };
        match *route {
            Route::Plain => (0..end).step_by(batch as usize).try_for_each(|from| {
                for (sequence, chunk) in (0..).zip(group.clone()) {
                    self.add(Stretch { chunk, sequence, ..part(from, from + batch) });
                }
                self.decode()
            }),
            Route::Pieces { ref sizes } => self.feed(whole, sizes),
            Route::Stepwise { at } => {
                self.feed(part(0, at), &[batch])?;
                self.feed(part(at, end), &[1])
            }
            Route::Split { at } => {
                self.feed(part(0, at), &[batch])?;
                self.feed(part(at, end), &[batch])
            }
            Route::Redo { at, count } => {
                self.feed(part(0, at), &[batch])?;
                self.feed(decoy(at, at + count), &[batch])?;
                if !self.llama.remove(0, at as i32) {
                    self.llama.clear();
                    self.feed(Stretch { score: false, ..part(0, at) }, &[batch])?;
                }
                self.feed(part(at, end), &[batch])
            }
            Route::Copy { at } | Route::Restore { at } => {
                self.feed(part(0, at), &[batch])?;
                match route {
                    Route::Copy { .. } => self.llama.copy(0, 1),
                    _ => self.llama.save_and_restore(0, 1)?,
                }
                self.feed(Stretch { sequence: 1, ..part(at, end) }, &[batch])
            }
            Route::Interleave { size, beside } => (0..end.div_ceil(size)).try_for_each(|call| {
                let other = call.saturating_mul(beside).min(end);
                self.add(Stretch { sequence: 1, ..decoy(other, other + beside) });
                self.add(part(call * size, call * size + size));
                self.decode()
            }),
            Route::Shift { at, by } => {
                let late = if self.llama.can_shift() { by } else { 0 };
                self.feed(Stretch { late, ..part(0, at) }, &[batch])?;
                if late > 0 {
                    self.llama.shift(0, -(late as i32));
                }
                self.feed(part(at, end), &[batch])
            }
        }
    }

    fn feed(&mut self, mut rest: Stretch, sizes: &[u32]) -> Result<(), String> {
        for size in sizes.iter().cycle() {
            if rest.from == rest.to {
                break;
            }
            let to = rest.to.min(rest.from + size);
            self.add(Stretch { to, ..rest });
            self.decode()?;
            rest.from = to;
        }
        Ok(())
    }

    fn token(&self, chunk: usize, position: u32) -> i32 {
        let own = self.tokens[chunk * self.batching.chunk as usize + position as usize];
        self.bos.filter(|_| position == 0).unwrap_or(own)
    }

    fn add(&mut self, stretch: Stretch) {
        let last = self.batching.chunk - 1;
        for position in stretch.from..stretch.to {
            // The stock tool asks for the last position's logits too, and the shape of a batch changes its bits.
            let wants_logits = !stretch.decoy && position >= self.batching.first_scored();
            if wants_logits && stretch.score && position < last {
                self.scored.push((self.entries.len(), stretch.chunk, position));
            }
            self.entries.push(Entry {
                token: self.token(stretch.chunk, if stretch.decoy { last - position } else { position }),
                position: (position + stretch.late) as i32,
                sequence: stretch.sequence,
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

    use super::*;
    use crate::case::{Knob, Knobs};

    /// A model whose logits are the tokens and positions that its sequence holds.
    #[derive(Default)]
    struct Echo {
        memory: BTreeMap<i32, Vec<(i32, i32)>>,
        rows: Vec<Vec<f32>>,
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

        fn save_and_restore(&mut self, from: i32, to: i32) -> Result<(), String> {
            self.memory = [(to, self.memory[&from].clone())].into();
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

    fn rows(echo: &mut Echo, batch: u32, route: &Route) -> BTreeMap<usize, (Vec<f32>, i32)> {
        let batching = Knobs::default().with(Knob::Chunk, 9).with(Knob::Batch, batch).batching();
        let tokens: Vec<i32> = (1..=30).collect();
        let mut rows = BTreeMap::new();
        evaluate(echo, &tokens, Some(77), batching, route, &mut |row, logits, next| {
            assert!(rows.insert(row, (logits.to_vec(), next)).is_none(), "row {row} came twice");
            Ok(())
        })
        .unwrap();
        rows
    }

    #[test]
    fn the_second_half_of_each_whole_chunk_is_scored_after_a_bos() {
        let mut echo = Echo::default();
        let rows = rows(&mut echo, 20, &Route::Plain);
        assert_eq!(echo.calls, [18, 9]);
        assert_eq!(rows.len(), 3 * 4);
        assert_eq!(rows[&4], (vec![7704.0, 1103.0, 1202.0, 1301.0, 1400.0], 15));
    }

    #[test]
    fn every_route_gives_the_plain_answer_whether_or_not_llama_cpp_refuses() {
        let plain = rows(&mut Echo::default(), 9, &Route::Plain);
        for at in 1..9 {
            let routes = [
                Route::Plain,
                Route::Pieces { sizes: vec![1, 3, 2] },
                Route::Stepwise { at },
                Route::Split { at },
                Route::Redo { at, count: 9 - at },
                Route::Copy { at },
                Route::Restore { at },
                Route::Interleave { size: 1 + at % 2, beside: 2 },
                Route::Shift { at, by: 5 },
            ];
            for (route, refuses) in routes.iter().flat_map(|route| [(route, false), (route, true)]) {
                let mut echo = Echo { refuses, ..Echo::default() };
                assert_eq!(rows(&mut echo, 4, route), plain, "{route}");
                assert!(echo.calls.iter().all(|size| (1..=4).contains(size)), "{route}");
            }
        }
    }
}
