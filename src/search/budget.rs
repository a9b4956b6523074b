//! Shares a job's time out among chunk lengths, and says which candidates cost too much.

use super::candidate::Candidate;
use super::pace::{Lap, Pace};
use crate::case::{Knob, Knobs, Model, Relation, Run, Side, Text, cost};
use crate::generate::{Length, Stretch};
use crate::model::ModelFacts;

/// Percent of the time for each `Length`.
const SHARES: [f64; 5] = [24.0, 18.0, 38.0, 14.0, 6.0];
/// A device makes long chunks cheap, and has kernels that only they reach.
const DEVICE_SHARES: [f64; 5] = [14.0, 18.0, 30.0, 36.0, 2.0];
/// On a device, a case of any length waits this long for contexts and passes, however small its model is.
const LEAST_TYPICAL_DEVICE_SECONDS: [f64; 5] = [0.07, 0.1, 0.2, 0.4, 0.0];
/// For making a model that several cases share there, and for its longest usual case.
const MODEL_SECONDS_ON_DEVICE: f64 = 0.8;
/// A device is taken to be this many times as fast as it has proved, since a small case proves little.
const OPTIMISM: f64 = 4.0;
/// Over one core, where no clock may be read.
const USUAL_SPEEDUP: f64 = 200.0;
/// While tiny cases keep reaching new coverage, which they do most cheaply, they borrow up to this much of the
/// next two lengths' shares.
const NEW_COVERAGE_LOAN: f64 = 0.8;
/// With over a hundred families they never stop doing so, so half of the loan is called in by this time.
const HALF_LOAN_SECONDS: f64 = 30.0;
const TYPICAL_CHUNK: [u32; 5] = [24, 128, 400, 2500, 8];
const TYPICAL_HUGE_TEXT_SECONDS: f64 = 0.2;
/// A candidate usually costs this many times a plain case of its length, and never more than this many times the usual.
const USUAL_COST_RATIO: f64 = 1.5;
const MAX_COST_RATIO: f64 = 12.0;
const MAX_LONG_COST_RATIO: f64 = 1.5;
const MAX_DEVICE_COST_RATIO: f64 = 6.0;
/// A case that takes over this many times its due, as one that starts a worker or hangs does, counts only as that.
const MAX_OVERRUN: f64 = 8.0;
/// One side of such a case costs about three plain runs.
const AUDITED_CASE_RATIO: f64 = 2.0;
/// Beside a large node's own work, its samples are few.
const AUDITED_LARGE_CASE_RATIO: f64 = 1.25;
/// For the two of a case to start.
const SERVERS_SECONDS: f64 = 0.2;
/// How much of its worth a new feature keeps after each visit.
const WORTH_KEPT: f64 = 0.4;

#[derive(Clone, Copy, Default)]
struct Spending {
    seconds: f64,
    cases: u32,
    pace: Pace,
}

pub struct Budget {
    /// The user's model, or else the plainest generated one, by which costs are judged.
    reference: ModelFacts,
    has_device: bool,
    /// How many times as fast as a core the device multiplies.
    speedup: f64,
    spent: [Spending; 5],
    /// The share of recent tiny cases on generated models that reached new coverage.
    freshness: f64,
}

impl Budget {
    pub fn new(reference: ModelFacts, has_device: bool, generates_models: bool) -> Budget {
        let freshness = f64::from(u8::from(generates_models));
        Budget { reference, has_device, speedup: 1.0, spent: Default::default(), freshness }
    }

    /// `decoding` is how long the case took in llama.cpp, where the search may look at a clock.
    pub fn note_speed(&mut self, Candidate { case, facts, .. }: &Candidate, decoding: Option<f64>) {
        if !self.has_device {
            return;
        }
        let offloaded: f64 = case.runs().map(|run| cost::offloaded_seconds(run, facts, chunks(run))).sum();
        let proved = decoding.map_or(USUAL_SPEEDUP, |it| if it > 0.0 { OPTIMISM * offloaded / it } else { 0.0 });
        self.speedup = self.speedup.max(proved);
    }

    fn seconds(&self, run: &Run, facts: &ModelFacts) -> f64 {
        match self.has_device {
            true => cost::seconds_with_device(run, facts, chunks(run), self.speedup),
            false => cost::seconds(run, facts, chunks(run)),
        }
    }

    pub fn estimate(&self, Candidate { case, facts, stretch, .. }: &Candidate) -> f64 {
        let runs: f64 = case.runs().map(|run| self.seconds(run, facts)).sum();
        let auditing = match (case.relation, stretch) {
            (Relation::Kernels, _) if self.has_device => cost::device_audit_seconds(&case.b, facts, chunks(&case.b)),
            (Relation::Kernels, Some(Stretch::Large)) => runs * (AUDITED_LARGE_CASE_RATIO - 1.0),
            (Relation::Kernels, _) => runs * (AUDITED_CASE_RATIO - 1.0),
            _ => 0.0,
        };
        let starting = match stretch {
            // Where every case starts servers, that tells none of them apart.
            Some(Stretch::Server) => SERVERS_SECONDS,
            Some(Stretch::Large) if self.has_device => facts.parameters as f64 * cost::SECONDS_PER_PARAMETER,
            _ => 0.0,
        };
        starting + runs + auditing + 2.0 * cost::tokenizing_seconds(&case.a.text)
    }

    /// The length whose share of the time would be least overdrawn by one more case. `next_long` is the estimate of
    /// the next long one, where that is drawn already.
    pub fn next_length(&self, lengths: &[Length], next_long: Option<f64>) -> Length {
        let mut shares = DEVICE_SHARES;
        if !self.has_device {
            shares = SHARES;
            let elapsed: f64 = self.spent.iter().map(|spent| spent.seconds).sum();
            let loan = NEW_COVERAGE_LOAN * self.freshness / (1.0 + elapsed / HALF_LOAN_SECONDS);
            for length in [Length::Short, Length::Medium] {
                let lent = shares[length as usize] * loan;
                shares[length as usize] -= lent;
                shares[Length::Tiny as usize] += lent;
            }
        }
        let drawn = |length: &Length| {
            let next = match next_long {
                Some(estimate) if *length == Length::Long => estimate * self.pace(*length),
                None if *length == Length::Long => 0.0,
                _ => self.expected_seconds(*length),
            };
            (self.spent[*length as usize].seconds + next) / shares[*length as usize]
        };
        lengths.iter().copied().min_by(|x, y| drawn(x).total_cmp(&drawn(y))).unwrap_or(Length::Tiny)
    }

    /// The chance with which to take a candidate estimated at `seconds`, or `None` if it is out of reach. One that costs ten
    /// times the usual is taken a tenth as often, so that each kind gets like time. A kernel with few `visits` is worth more.
    pub fn chance(&self, length: Length, chunk: u32, seconds: f64, visits: Option<u32>) -> Option<f64> {
        // On the CPU a long chunk is held against others as long, or the longest would never be taken.
        let (usual, most) = match length {
            Length::Long if self.has_device => (self.typical_seconds(length), MAX_DEVICE_COST_RATIO),
            Length::Long => (self.plain_seconds(chunk), MAX_LONG_COST_RATIO),
            length => (USUAL_COST_RATIO * self.typical_seconds(length), MAX_COST_RATIO),
        };

        let worth = 1.0 + visits.map_or(0.0, |visits| MAX_COST_RATIO * WORTH_KEPT.powi(visits.min(100) as i32));
        let is_in_reach =
            seconds <= most * usual * if length == Length::Long || self.has_device { 1.0 } else { worth.sqrt() };
        is_in_reach.then(|| (worth * usual / seconds).min(1.0))
    }

    /// The most parameters at which a case of one usual ubatch is estimated at no more than this.
    pub fn parameters_for(&self, seconds: f64) -> u64 {
        // Beside a device's speed, to make the model is much of its case.
        let making = if self.has_device { 2.0 * cost::SECONDS_PER_PARAMETER } else { 0.0 };
        (seconds / (making + 2.0 * 512.0 * cost::SECONDS_PER_MULTIPLY / self.speedup)) as u64
    }

    /// The same for a model that is to take cases of every length, where a device does the work.
    pub fn parameters_on_device(&self) -> Option<u64> {
        self.has_device.then(|| self.parameters_for(MODEL_SECONDS_ON_DEVICE))
    }

    pub fn fits_in(&self, length: Length, estimate: f64, seconds_left: f64) -> bool {
        estimate * self.pace(length) <= seconds_left
    }

    /// Seconds taken for each second of `cost`'s estimate, at this length or else the nearest shorter one that has run.
    pub fn pace(&self, length: Length) -> f64 {
        self.spent[..=length as usize].iter().rev().find_map(|spent| spent.pace.ratio()).unwrap_or(1.0)
    }

    fn expected_seconds(&self, length: Length) -> f64 {
        match self.spent[length as usize] {
            Spending { cases: 0, .. } => self.typical_seconds(length) * self.pace(length),
            Spending { seconds, cases, .. } => seconds / f64::from(cases),
        }
    }

    fn charge(&mut self, length: Length, seconds: f64) {
        self.spent[length as usize].seconds += seconds;
        self.spent[length as usize].cases += 1;
    }

    pub fn charge_case(&mut self, length: Length, lap: Lap) {
        let pace = self.pace(length);
        let seconds = lap.seconds.min(MAX_OVERRUN * lap.estimate * pace);
        self.charge(length, seconds);
        self.spent[length as usize].pace.note(Lap { seconds, ..lap }, pace);
    }

    /// For a turn that gave no case, which must cost something or it would never end.
    pub fn charge_turn(&mut self, length: Length, share_of_a_case: f64) {
        self.charge(length, self.expected_seconds(length) * share_of_a_case);
    }

    pub fn note_tiny_case(&mut self, is_new_coverage: bool) {
        self.freshness += (f64::from(u8::from(is_new_coverage)) - self.freshness) * 0.02;
    }

    fn typical_seconds(&self, length: Length) -> f64 {
        let least = if self.has_device { LEAST_TYPICAL_DEVICE_SECONDS[length as usize] } else { 0.0 };
        self.plain_seconds(TYPICAL_CHUNK[length as usize]).max(least)
            + if length == Length::HugeText { TYPICAL_HUGE_TEXT_SECONDS } else { 0.0 }
    }

    /// For both sides of a plain case.
    fn plain_seconds(&self, chunk: u32) -> f64 {
        let knobs = Knobs::default().with(Knob::Chunk, chunk).with(Knob::Batch, chunk);
        let side = Side { knobs: knobs.with(Knob::FlashAttention, "off"), ..Side::default() };
        2.0 * self.seconds(&Run::new(Model::File(Default::default()), side, Text::default()), &self.reference)
    }
}

fn chunks(run: &Run) -> usize {
    run.batching().chunks.unwrap_or(1) as usize
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Recipe, WeightType};

    #[test]
    fn an_expensive_long_case_waits_until_its_share_has_paid_for_it() {
        let mut budget = Budget::new(Recipe::new("llama", WeightType::F32, 0).unwrap().facts(), false, false);
        let mut others = 0.0;
        while budget.next_length(&[Length::Tiny, Length::Long], Some(7.0)) == Length::Tiny {
            budget.charge_case(Length::Tiny, Lap::whole(0.01, 0.02));
            others += 0.02;
        }
        let earned = others * SHARES[Length::Long as usize] / SHARES[Length::Tiny as usize];
        assert!((earned - 2.0 * 7.0).abs() < 0.1, "{earned}");
    }

    #[test]
    fn tiny_cases_that_never_stop_reaching_new_coverage_leave_the_longer_ones_most_of_their_time() {
        let mut budget = Budget::new(Recipe::new("llama", WeightType::F32, 0).unwrap().facts(), false, true);
        for _ in 0..3000 {
            budget.charge_case(budget.next_length(&Length::ALL, None), Lap::whole(0.1, 0.1));
            budget.note_tiny_case(true);
        }
        let percent = budget.spent[Length::Medium as usize].seconds / 3.0;
        assert!(percent > 0.85 * SHARES[Length::Medium as usize], "{percent}");
    }

    #[test]
    fn one_runaway_case_does_not_keep_its_length_out_for_the_rest_of_a_run() {
        let mut budget = Budget::new(Recipe::new("llama", WeightType::F32, 0).unwrap().facts(), true, false);
        budget.charge_case(Length::Long, Lap::whole(0.5, 100.0));
        (0..200).for_each(|_| budget.charge_case(Length::Tiny, Lap::whole(0.01, 0.01)));
        assert_eq!(budget.next_length(&[Length::Tiny, Length::Long], Some(0.01)), Length::Long);
    }
}
