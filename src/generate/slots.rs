//! Draws long routes, on which several sequences come and go as a server's slots do.

use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};

use super::numbers;
use crate::case::{Batching, Draft, Idle, MAX_SHIFTED_POSITION, Outputs, Part, Route, Run, Sequences, Step, rules};
use crate::model::ModelFacts;

const MOST_STEPS: u32 = 400;
/// Beyond those that fill the slots.
const TOKENS_A_STEP: u32 = 4;
/// Each shift rounds the cached keys once more, and the limits of rounding allow for only a few.
const MOST_SHIFTS: usize = 4;
/// The share of routes that may take [liberties](crate::case::Liberty).
const FREE_ROUTES: f64 = 0.12;
/// About what a layer has.
const OPERATIONS: u32 = 40;

/// One kind of thing that befalls a slot. A route has only some of them, so that each is dense in a few routes, and so
/// that a bug in one can't hide those in the others.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Grow,
    /// A new request takes the slot.
    Replace,
    /// One that shares a prefix with the last does.
    Edit,
    Speculate,
    Fork,
    Shift,
    Cut,
    /// Through the prompt cache.
    Swap,
    Reload,
    Checkpoint,
    Keep,
    Abort,
    Overfill,
    Embed,
    Adapt,
    /// All slots lose their tails, or all that they hold.
    Sweep,
    Idle,
}

/// Each with the percentage of routes that have it, and its weight there.
const EVENTS: [(Event, u32, u32); 17] = [
    (Event::Grow, 100, 12),
    (Event::Replace, 70, 2),
    (Event::Edit, 40, 3),
    (Event::Speculate, 30, 4),
    (Event::Fork, 35, 3),
    (Event::Shift, 30, 3),
    (Event::Cut, 60, 3),
    (Event::Swap, 30, 3),
    (Event::Reload, 12, 2),
    (Event::Checkpoint, 30, 4),
    (Event::Keep, 25, 1),
    (Event::Abort, 12, 2),
    (Event::Overfill, 10, 1),
    (Event::Embed, 10, 2),
    (Event::Adapt, 10, 2),
    (Event::Sweep, 15, 1),
    (Event::Idle, 20, 3),
];

pub struct Scene<'a> {
    pub run: &'a Run,
    pub slots: u32,
    pub model: &'a ModelFacts,
}

struct Writer<'a, R> {
    scene: &'a Scene<'a>,
    batching: Batching,
    random: &'a mut R,
    sequences: Sequences,
    steps: Vec<Step>,
    /// Whether each slot goes on with the text, and not with another user's.
    is_scored: Vec<bool>,
    tokens: u32,
    takes_liberties: bool,
}

/// With a parent, the route has the start and the end of that one, and new steps between them.
pub fn draw(scene: &Scene, parent: Option<&Route>, random: &mut impl Rng) -> Route {
    let batching = scene.run.batching();
    let is_possible = |event: Event| match event {
        Event::Cut => rules::allows_cuts(scene.run, scene.model),
        Event::Overfill => scene.model.has_attention,
        _ => true,
    };
    let events = EVENTS.iter().filter(|(event, percent, _)| is_possible(*event) && random.random_ratio(*percent, 100));
    let events = Vec::from_iter(events);
    let inherited = parent.map_or(&[][..], |parent| &parent.steps);
    let mut ends = [0, 0].map(|_| random.random_range(0..=inherited.len() as u32) as usize);
    ends.sort_unstable();
    let most_steps = ends[0] + numbers::spread(if parent.is_some() { 1 } else { 8 }, MOST_STEPS, random) as usize;
    let most_tokens = batching.chunk * scene.slots * random.random_range(2..=4) / 2 + TOKENS_A_STEP * most_steps as u32;
    let mut writer = Writer {
        scene,
        sequences: scene.run.context(),
        steps: Vec::new(),
        is_scored: (0..scene.slots).map(|_| random.random_ratio(3, 5)).collect(),
        tokens: 0,
        takes_liberties: random.random_bool(FREE_ROUTES),
        batching,
        random,
    };
    inherited[..ends[0]].iter().for_each(|step| _ = writer.push(step.clone()));
    // Some routes have all of their text in another mode.
    for (event, step) in [(Event::Adapt, Step::Adapter { on: true }), (Event::Embed, Step::Embeddings { on: true })] {
        if events.iter().any(|(drawn, ..)| *drawn == event) && writer.random.random_bool(0.5) {
            writer.push(step);
        }
    }
    writer.grow(true);
    for _ in 0..2 * MOST_STEPS {
        if writer.steps.len() >= most_steps || writer.tokens >= most_tokens {
            break;
        }
        let (event, ..) = **events.choose_weighted(writer.random, |(.., weight)| *weight).expect("every route grows");
        writer.befall(event);
    }
    inherited[ends[1]..].iter().for_each(|step| _ = writer.push(step.clone()));
    writer.grow(true);
    Route::of(writer.steps).repaired(batching)
}

impl<R: Rng> Writer<'_, R> {
    /// Says whether the step was legal, and so taken.
    fn push(&mut self, step: Step) -> bool {
        let is_shift = |step: &Step| matches!(step, Step::Shift { .. } | Step::Cut { .. });
        let is_too_many = is_shift(&step) && self.steps.iter().filter(|it| is_shift(it)).count() >= MOST_SHIFTS;
        let mut after = self.sequences.clone();
        let Some(calls) = after.apply(&step).filter(|_| !is_too_many) else { return false };
        if !self.takes_liberties && !after.liberties().is_empty() {
            return false;
        }
        self.sequences = after;
        self.tokens += calls.iter().flat_map(|call| call.spans()).map(|span| span.positions.len() as u32).sum::<u32>();
        self.steps.push(step);
        true
    }

    fn any_slot(&mut self) -> u32 {
        self.random.random_range(0..self.scene.slots)
    }

    fn room(&self, sequence: u32) -> u32 {
        self.batching.chunk - self.sequences.held(sequence).end()
    }

    /// A few tokens mostly, as guesses are.
    fn draft(&mut self, sequence: u32) -> Draft {
        let most = if self.random.random_ratio(3, 4) { 8 } else { u32::MAX };
        Draft { sequence, tokens: numbers::spread(1, self.room(sequence).min(most), self.random) }
    }

    /// Removes a tail. Only the chunk's second half is scored, so most leave the first alone.
    fn trim(&mut self, sequence: u32) {
        let end = self.sequences.held(sequence).end();
        let most = if self.random.random_ratio(3, 4) { end.saturating_sub(self.batching.first_scored()) } else { end };
        let from = end.saturating_sub(numbers::boundary(1, most, self.random));
        self.push(Step::Remove { sequence, from: Some(from) });
    }

    fn drop_slot(&mut self, sequence: u32) {
        self.push(Step::Remove { sequence, from: Some(0) });
        self.is_scored[sequence as usize] = self.random.random_ratio(3, 5);
    }

    /// Slots that are still at their prompts take many tokens, and the others mostly one.
    fn grow(&mut self, all: bool) {
        let Batching { chunk, batch, .. } = self.batching;
        let mut slots = Vec::from_iter((0..self.scene.slots).filter(|slot| self.room(*slot) > 0));
        slots.shuffle(self.random);
        if !all {
            slots.truncate(self.random.random_range(1..=self.scene.slots) as usize);
        }
        if self.random.random_bool(0.5) {
            slots.sort_unstable();
        }
        let (mut parts, mut left, mut rounds) = (Vec::new(), batch, numbers::spread(1, 8, self.random));
        for (later, sequence) in (0..slots.len() as u32).rev().zip(slots) {
            let room = self.room(sequence);
            let wanted = match self.random.random_range(0..8u32) {
                1.. if room > chunk * 2 / 3 => self.random.random_range(room / 3..=room - room / 8),
                0..3 => numbers::boundary(1, room.div_ceil(2), self.random),
                _ => 1,
            };
            let tokens = wanted.min(left.saturating_sub(later)).max(1);
            left = left.saturating_sub(tokens);
            rounds = if wanted > tokens { wanted / tokens } else { rounds.min(room.div_ceil(2 * tokens)) };
            let is_text = self.is_scored[sequence as usize] && self.sequences.held(sequence).draft == 0;
            let is_text = is_text && self.sequences.switches_for_text().is_empty();
            let [text, draft] = if is_text { [tokens, 0] } else { [0, tokens] };
            parts.push(Part { sequence, text, draft });
        }
        let outputs = [Outputs::All, Outputs::All, Outputs::All, Outputs::Last, Outputs::Few];
        let outputs = outputs.choose(self.random).copied().unwrap_or_default();
        let mixed = parts.len() > 1 && self.random.random_ratio(1, 5);
        self.push(Step::Batch { parts, rounds, mixed, outputs });
    }

    /// Another user's request has the other setting.
    fn in_other_mode(&mut self, sequence: u32, switch: fn(bool) -> Step) {
        let on = self.push(switch(true));
        self.push(switch(on));
        let draft = self.draft(sequence);
        self.push(Step::Draft(draft));
        self.push(switch(!on));
        if self.random.random_bool(0.5) {
            self.push(Step::Remove { sequence, from: None });
        }
    }

    fn befall(&mut self, event: Event) {
        let (sequence, other) = (self.any_slot(), self.any_slot());
        let (held, chunk) = (self.sequences.held(sequence), self.batching.chunk);
        let is_heads = self.random.random_bool(0.5);
        match event {
            Event::Grow if self.room(sequence) == 0 && is_heads => self.drop_slot(sequence),
            Event::Grow => self.grow(false),
            Event::Replace => self.drop_slot(sequence),
            Event::Edit => {
                self.trim(sequence);
                self.is_scored[sequence as usize] = self.random.random_ratio(2, 3);
            }
            Event::Speculate => {
                let (accepted, rejected) = (self.draft(sequence).tokens.min(4), self.draft(sequence).tokens);
                let mut parts = vec![Part { sequence, text: accepted, draft: rejected }];
                parts.extend((other != sequence).then_some(Part { sequence: other, text: 1, draft: 0 }));
                self.push(Step::Batch { parts, rounds: 1, mixed: false, outputs: Outputs::All });
                self.push(Step::Remove { sequence, from: None });
            }
            Event::Fork if other != sequence && held.end() > 0 => {
                self.drop_slot(other);
                self.push(Step::Copy { from: sequence, to: other });
                if is_heads && self.random.random_bool(0.5) {
                    self.trim(other);
                }
            }
            Event::Shift => {
                let most = MAX_SHIFTED_POSITION.saturating_sub(chunk).min(chunk.max(64));
                let to = if held.start > 0 && is_heads { 0 } else { numbers::boundary(0, most, self.random).min(most) };
                self.push(Step::Shift { sequence, to });
            }
            Event::Cut => {
                let tokens = numbers::boundary(1, self.room(sequence) / 2, self.random);
                let to = held.text + numbers::boundary(1, self.room(sequence) / 2, self.random);
                self.push(Step::Cut { draft: Draft { sequence, tokens }, to });
            }
            Event::Swap => {
                if is_heads && self.push(Step::Restore { sequence }) {
                    self.is_scored[sequence as usize] = true;
                } else if self.push(Step::Save { sequence }) && other == sequence {
                    self.drop_slot(sequence);
                }
            }
            Event::Reload => {
                if !(is_heads && self.push(Step::RestoreAll)) {
                    self.push(Step::SaveAll);
                }
            }
            Event::Checkpoint => {
                if !(is_heads && self.push(Step::Rollback { sequence })) {
                    let on_device = self.takes_liberties && self.random.random_bool(0.5);
                    self.push(Step::Checkpoint { sequence, on_device });
                    // As for a draft that the memory can't take back by itself.
                    if self.random.random_bool(0.5) {
                        let draft = self.draft(sequence);
                        if self.push(Step::Draft(draft)) && !self.push(Step::Rollback { sequence }) {
                            self.push(Step::Remove { sequence, from: None });
                        }
                    }
                }
            }
            Event::Keep => _ = self.push(if is_heads || other > 0 { Step::Keep { sequence } } else { Step::Clear }),
            Event::Abort => {
                let after = numbers::spread(1, 2 * OPERATIONS * self.scene.model.layers, self.random);
                let draft = self.draft(sequence);
                self.push(Step::Abort { draft, after });
            }
            Event::Overfill => {
                self.drop_slot(sequence);
                self.push(Step::Overfill { sequence });
                self.tokens += chunk * self.scene.slots / 2;
            }
            Event::Embed => self.in_other_mode(sequence, |on| Step::Embeddings { on }),
            Event::Adapt => self.in_other_mode(sequence, |on| Step::Adapter { on }),
            Event::Sweep => {
                let tail = held.end().saturating_sub(numbers::boundary(1, held.end(), self.random));
                let all = if other == 0 { Step::RemoveFromAll { from: 0 } } else { Step::Forget };
                self.push(if is_heads { Step::RemoveFromAll { from: tail } } else { all });
            }
            Event::Idle => {
                let call = Idle::ALL.choose(self.random).copied().unwrap_or(Idle::RemoveNothing);
                if !self.push(Step::Idle { call, sequence }) && is_heads {
                    self.drop_slot(sequence);
                    self.push(Step::Idle { call, sequence });
                }
            }
            Event::Fork => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::SeedableRng;

    use super::*;
    use crate::case::{Model, Side, Text};
    use crate::generate::Random;
    use crate::model::{Dimension, Recipe, WeightType};

    #[test]
    fn routes_are_legal_have_every_kind_of_step_and_reach_hundreds_of_them() {
        let mut recipe = Recipe::new("llama", WeightType::F32, 0).unwrap();
        recipe.shape.insert(Dimension::Layers, 1);
        let (model, side) = (recipe.facts(), Side::parse("-c 120 -b 480").unwrap().side);
        let run = Run::new(Model::Generated(recipe), side, Text::default());
        let (scene, batching) = (Scene { run: &run, slots: 4, model: &model }, run.batching());
        let random = &mut Random::seed_from_u64(1);
        let mut routes = Vec::from_iter((0..300).map(|_| draw(&scene, None, random)));
        routes.extend(routes.clone().iter().map(|parent| draw(&scene, Some(parent), random)));
        assert!(routes.iter().all(|route| route.fits(batching)));
        let name = |step: &Step| format!("{step:?}").split([' ', '(']).next().map(String::from);
        let kinds = BTreeSet::from_iter(routes.iter().flat_map(|route| &route.steps).map(name));
        assert_eq!(kinds.len(), 22, "{kinds:?}");
        assert!(routes.iter().any(|route| route.steps.len() >= 200));
        assert!(routes.iter().any(|route| route.text_mode().adapter));
        let takes_liberties = |route: &&Route| !Run { route: (*route).clone(), ..run.clone() }.liberties().is_empty();
        assert!((1..40).contains(&routes[..300].iter().filter(takes_liberties).count()));
    }
}
