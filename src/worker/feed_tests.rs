use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::case::{Draft, Idle, Knob, Knobs, Mode, Outputs, Part, Pattern, State, Step};

const CELLS: usize = 40;

/// For each token of a sequence: itself, marked with the mode that it was decoded in, and its position.
type Memory = BTreeMap<u32, Vec<(i32, i32)>>;

/// A model whose logits are the tokens and positions that its sequence holds.
#[derive(Default)]
struct Echo {
    memory: Memory,
    rows: Vec<Option<Vec<f32>>>,
    states: BTreeMap<usize, Memory>,
    mode: Mode,
    refuses: bool,
    calls: Vec<usize>,
}

impl Echo {
    fn held(&mut self, sequence: u32) -> &mut Vec<(i32, i32)> {
        self.memory.entry(sequence).or_default()
    }
}

impl Llama for Echo {
    fn decode(&mut self, entries: &[Entry]) -> i32 {
        if self.memory.values().flatten().count() + entries.len() > CELLS {
            return NO_SLOT;
        }
        self.calls.push(entries.len());
        self.rows.clear();
        let mark = 1000 * i32::from(self.mode.adapter) + 2000 * i32::from(self.mode.embeddings);
        for entry in entries {
            let held = self.held(entry.sequence as u32);
            assert!(held.last().is_none_or(|last| last.1 + 1 == entry.position), "positions must be consecutive");
            held.push((entry.token + mark, entry.position));
            let row = held.iter().map(|(token, at)| (token * 100 + entry.position - at) as f32).collect();
            self.rows.push(entry.wants_logits.then_some(row));
        }
        0
    }

    fn attempt(&mut self, entries: &[Entry], abort_after: Option<u32>) -> i32 {
        let done = abort_after.map_or(entries.len(), |after| entries.len().min(after as usize));
        self.decode(&entries[..done]).max(if done < entries.len() { ABORTED } else { 0 })
    }

    fn logits(&mut self, entry: usize) -> Result<&[f32], Halt> {
        Ok(self.rows[entry].as_ref().expect("only rows that were asked for are read"))
    }

    fn call(&mut self, call: &ContextCall) -> Result<bool, Halt> {
        match call.clone() {
            ContextCall::Remove { .. } if self.refuses => return Ok(false),
            ContextCall::Remove { sequence, from } => self.held(sequence).retain(|(_, at)| *at < from as i32),
            ContextCall::Cut { sequence, range, .. } => {
                self.held(sequence).retain(|(_, at)| !range.contains(&(*at as u32)));
                let later = self.held(sequence).iter_mut().filter(|(_, at)| *at >= range.end as i32);
                later.for_each(|(_, at)| *at -= range.len() as i32);
            }
            ContextCall::Drop { sequence } => self.held(sequence).clear(),
            ContextCall::Keep { sequence } => self.memory.retain(|held, _| *held == sequence),
            ContextCall::Copy { from, to } => *self.held(to) = self.held(from).clone(),
            ContextCall::Save(state @ State::Whole) => drop(self.states.insert(state.shelf(), self.memory.clone())),
            ContextCall::Save(state @ (State::Sequence(sequence) | State::Checkpoint { sequence, .. })) => {
                self.states.insert(state.shelf(), [(0, self.memory[&sequence].clone())].into());
            }
            ContextCall::Restore(state @ State::Whole) => self.memory = self.states[&state.shelf()].clone(),
            ContextCall::Restore(state @ State::Sequence(sequence)) => {
                *self.held(sequence) = self.states[&state.shelf()][&0].clone();
            }
            ContextCall::Restore(state @ State::Checkpoint { sequence, .. }) => {
                // A draft may have been decoded again in another mode.
                let unmarked = |held: &[(i32, i32)]| Vec::from_iter(held.iter().map(|(token, at)| (token % 1000, *at)));
                let then = unmarked(&self.states[&state.shelf()][&0]);
                assert!(unmarked(self.held(sequence)).starts_with(&then), "a partial state needs the rest to be there");
            }
            ContextCall::Clear | ContextCall::Forget => self.memory.clear(),
            ContextCall::RemoveFromAll { from } if !self.refuses => {
                self.memory.values_mut().for_each(|held| held.retain(|(_, at)| *at < from as i32));
            }
            ContextCall::RemoveFromAll { .. } | ContextCall::InvalidBatches => {}
            ContextCall::ReloadEmpty { sequence } => assert!(self.held(sequence).is_empty()),
            ContextCall::Shift { sequence, by } => {
                assert!(!self.refuses);
                self.held(sequence).iter_mut().for_each(|(_, at)| *at += by);
            }
            ContextCall::Embeddings(on) => self.mode.embeddings = on,
            ContextCall::Adapter(on) => self.mode.adapter = on,
        }
        Ok(true)
    }

    fn can_shift(&mut self) -> bool {
        !self.refuses
    }

    fn overfilling_length(&mut self) -> u32 {
        2 * CELLS as u32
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
        assert!(earlier.is_none_or(|earlier| earlier == rows[&row]), "row {row} changed on {route}");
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
    let reference = if route.is_free_form() { route.reference(batching(9)) } else { Route::default() };
    for refuses in [false, true] {
        let mut echo = Echo { refuses, ..Echo::default() };
        assert_eq!(rows(&mut echo, 4, route), rows(&mut Echo::default(), 9, &reference), "{route}");
        assert!(echo.calls.iter().all(|size| (1..=4).contains(size)) && echo.mode == Mode::default(), "{route}");
    }
}

#[test]
fn every_named_route_gives_the_plain_answer_whether_or_not_llama_cpp_refuses() {
    (1..9).flat_map(Pattern::examples).for_each(|pattern| assert_gives_the_plain_answer(&pattern.into()));
}

fn any_step() -> impl Strategy<Value = Step> {
    (0..22, 0..3u32, 0..3u32, 0..10u32, 1..4u32).prop_map(|(kind, sequence, other, position, tokens)| {
        let (draft, on) = (Draft { sequence, tokens }, position % 2 == 0);
        match kind {
            0 | 1 => Step::decode(sequence, Some(position)),
            2 => Step::Decode { sequence: other, to: Some(position), calls: vec![1], beside: Some(draft) },
            3 => Step::Draft(draft),
            4 | 5 => Step::Remove { sequence, from: (other > 0).then_some(position) },
            6 => Step::Copy { from: sequence, to: other },
            7 if position == 0 => Step::Clear,
            7 => Step::Save { sequence },
            8 => Step::Restore { sequence },
            9 => Step::Shift { sequence, to: position },
            10..13 => Step::Batch {
                parts: vec![
                    Part { sequence, text: tokens, draft: position / 8 },
                    Part { sequence: other, text: 1, draft: 0 },
                ],
                rounds: 1 + position % 3,
                mixed: on,
                outputs: [Outputs::All, Outputs::Last, Outputs::Few][other as usize],
            },
            13 => Step::Cut { draft, to: position },
            14 => [Step::Keep { sequence }, Step::SaveAll, Step::RestoreAll][other as usize].clone(),
            15 => Step::Checkpoint { sequence, on_device: on },
            16 => Step::Rollback { sequence },
            17 => Step::Abort { draft, after: 1 + other },
            18 if other == 0 => Step::Overfill { sequence },
            18 => Step::Embeddings { on },
            19 if other == 0 => Step::Forget,
            19 => Step::RemoveFromAll { from: position },
            20 => Step::Idle { call: Idle::ALL[position as usize / 2], sequence },
            _ => Step::Adapter { on },
        }
    })
}

proptest! {
    #![proptest_config(crate::seeded_properties(2048))]

    #[test]
    fn any_steps_once_repaired_give_the_plain_answer_and_survive_their_json(steps in proptest::collection::vec(any_step(), 0..60)) {
        let route = Route::of(steps).repaired(batching(4));
        assert_gives_the_plain_answer(&route);
        prop_assert_eq!(serde_json::from_value::<Route>(serde_json::to_value(&route).unwrap()).unwrap(), route);
    }
}
