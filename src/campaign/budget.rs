//! Shares a job's time out among chunk lengths, and says which drafts cost too much.

use crate::case::{Knob, Knobs, Model, Run, Side, Text, cost};
use crate::model::ModelFacts;
use crate::mutate::Length;

/// Percent of the time for each `Length`.
const SHARES: [f64; 5] = [24.0, 18.0, 38.0, 14.0, 6.0];
/// A device makes long chunks cheap, and has kernels that only they reach.
const DEVICE_SHARES: [f64; 5] = [8.0, 10.0, 22.0, 58.0, 2.0];
/// While tiny cases keep reaching new ground, which they do most cheaply, they borrow up to this much of the
/// next two lengths' shares.
const FRESH_GROUND_LOAN: f64 = 0.8;
const TYPICAL_CHUNK: [u32; 5] = [24, 128, 400, 2500, 8];
const TYPICAL_HUGE_TEXT_SECONDS: f64 = 0.2;
/// A draft usually costs this many times a plain case of its length, and never more than this many times the usual.
const USUAL_COST_RATIO: f64 = 1.5;
const MAX_COST_RATIO: f64 = 12.0;
const MAX_LONG_COST_RATIO: f64 = 2.5;
/// How much of its worth untrodden ground keeps after each visit.
const WORTH_KEPT: f64 = 0.7;

#[derive(Clone, Copy, Default)]
struct Spending {
    seconds: f64,
    cases: u32,
}

pub struct Budget {
    /// The user's model, or else the plainest generated one, by which costs are judged.
    reference: ModelFacts,
    has_device: bool,
    spent: [Spending; 5],
    /// Seconds taken for each second of `cost`'s estimate.
    pace: f64,
    /// The share of recent tiny cases on generated models that reached new ground.
    freshness: f64,
}

impl Budget {
    pub fn new(reference: ModelFacts, has_device: bool, generates_models: bool) -> Budget {
        let freshness = f64::from(u8::from(generates_models));
        Budget { reference, has_device, spent: Default::default(), pace: 1.0, freshness }
    }

    /// The length whose share of the time would be least overdrawn by one more case.
    pub fn next_length(&self, lengths: &[Length]) -> Length {
        let mut shares = DEVICE_SHARES;
        if !self.has_device {
            shares = SHARES;
            for length in [Length::Short, Length::Medium] {
                let lent = shares[length as usize] * FRESH_GROUND_LOAN * self.freshness;
                shares[length as usize] -= lent;
                shares[Length::Tiny as usize] += lent;
            }
        }
        let drawn = |length: &Length| {
            (self.spent[*length as usize].seconds + self.expected_seconds(*length)) / shares[*length as usize]
        };
        lengths.iter().copied().min_by(|x, y| drawn(x).total_cmp(&drawn(y))).unwrap_or(Length::Tiny)
    }

    /// The chance with which to take a draft estimated at `seconds`, or `None` if it is out of reach. One that costs ten
    /// times the usual is taken a tenth as often, so that each kind gets like time. A kernel with few `visits` is worth more.
    pub fn chance(&self, length: Length, chunk: u32, seconds: f64, visits: Option<u32>) -> Option<f64> {
        // A long chunk is held against others as long, or the longest would never be taken, and may cost little more.
        let (usual, most) = match length {
            Length::Long => (plain_seconds(chunk, &self.reference), MAX_LONG_COST_RATIO),
            length => (USUAL_COST_RATIO * typical_seconds(length, &self.reference), MAX_COST_RATIO),
        };
        let most = if self.has_device { MAX_COST_RATIO } else { most };
        let worth = 1.0 + visits.map_or(0.0, |visits| MAX_COST_RATIO * WORTH_KEPT.powi(visits.min(100) as i32));
        let is_in_reach = seconds <= most * usual * if length == Length::Long { 1.0 } else { worth.sqrt() };
        is_in_reach.then(|| (worth * usual / seconds).min(1.0))
    }

    pub fn fits_in(&self, estimate: f64, seconds_left: f64) -> bool {
        estimate * self.pace <= seconds_left
    }

    fn expected_seconds(&self, length: Length) -> f64 {
        match self.spent[length as usize] {
            Spending { cases: 0, .. } => typical_seconds(length, &self.reference) * self.pace,
            Spending { seconds, cases } => seconds / f64::from(cases),
        }
    }

    fn charge(&mut self, length: Length, seconds: f64) {
        self.spent[length as usize].seconds += seconds;
        self.spent[length as usize].cases += 1;
    }

    pub fn charge_case(&mut self, length: Length, estimate: f64, seconds: f64) {
        self.charge(length, seconds);
        self.pace += (seconds / estimate - self.pace).clamp(-self.pace, self.pace) * 0.1;
    }

    /// For a turn that gave no case, which must cost something or it would never end.
    pub fn charge_turn(&mut self, length: Length, share_of_a_case: f64) {
        self.charge(length, self.expected_seconds(length) * share_of_a_case);
    }

    pub fn note_tiny_case(&mut self, is_new_ground: bool) {
        self.freshness += (f64::from(u8::from(is_new_ground)) - self.freshness) * 0.02;
    }
}

fn typical_seconds(length: Length, facts: &ModelFacts) -> f64 {
    plain_seconds(TYPICAL_CHUNK[length as usize], facts)
        + if length == Length::HugeText { TYPICAL_HUGE_TEXT_SECONDS } else { 0.0 }
}

/// For both sides of a plain case.
fn plain_seconds(chunk: u32, facts: &ModelFacts) -> f64 {
    let side = Side { knobs: Knobs::default().with(Knob::Chunk, chunk).with(Knob::Batch, chunk), ..Side::default() };
    2.0 * cost::seconds(&Run::new(Model::File(Default::default()), side, Text::default()), facts, 1)
}
