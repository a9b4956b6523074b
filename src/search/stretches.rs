//! Shares part of a job's time out among the stretches. A case waits until its share has paid for it.

use super::candidate::Candidate;
use super::pace::{Lap, Pace};
use crate::generate::Stretch;

/// What a stretch may take.
struct Terms {
    /// Of the time.
    share: f64,
    /// That the share is to pay for.
    fewest_cases: f64,
    /// A long campaign is better off with more cases than with slower ones.
    most_seconds: f64,
}

fn terms(stretch: Stretch, has_device: bool) -> Terms {
    let (share, fewest_cases, most_seconds) = match stretch {
        Stretch::Large if has_device => (0.2, 4.0, 6.0),
        Stretch::Large => (0.12, 16.0, 20.0),
        Stretch::Threads if has_device => (0.01, 4.0, 5.0),
        Stretch::Threads => (0.08, 24.0, 5.0),
        Stretch::Far => (0.06, 1.5, 300.0),
        Stretch::Server => (0.1, 16.0, 60.0),
        Stretch::Races => (0.1, 12.0, 2.0),
    };
    Terms { share, fewest_cases, most_seconds }
}

/// The cheapest cases find the most at first.
const HEAD_START_SECONDS: f64 = 4.0;
/// Until this many have run, the pace of a very slow device is far from known, and one stretch could take all the time.
const HEAD_START_CASES: u32 = 16;

/// After this many, the build is taken to be unable, as a server is that is too old for our requests.
const MOST_SKIPPED: u32 = 8;

#[derive(Default)]
struct Account {
    spent: f64,
    pace: Pace,
    skipped_in_a_row: u32,
    /// With its estimate.
    waiting: Option<(Candidate, f64)>,
}

impl Account {
    /// `other` is that of ordinary cases, which stands in until some of these have run.
    fn pace(&self, other: f64) -> f64 {
        self.pace.ratio().unwrap_or(other)
    }
}

#[derive(Default)]
pub struct Stretches {
    possible: Vec<Stretch>,
    has_device: bool,
    accounts: [Account; Stretch::ALL.len()],
    /// All of the job's searching so far.
    total: f64,
    cases: u32,
}

impl Stretches {
    pub fn new(possible: Vec<Stretch>, has_device: bool) -> Stretches {
        Stretches { possible, has_device, ..Stretches::default() }
    }

    fn credit(&self, stretch: Stretch) -> f64 {
        terms(stretch, self.has_device).share * (self.total - HEAD_START_SECONDS)
            - self.accounts[stretch as usize].spent
    }

    /// One that has time to its credit and no case, with the highest estimate that a case of it may have.
    pub fn in_need(&self, seconds_left: f64, pace: f64) -> Option<(Stretch, f64)> {
        let is_in_need = |it: &Stretch| self.accounts[*it as usize].waiting.is_none() && self.credit(*it) > 0.0;
        let stretch = self.possible.iter().copied().find(is_in_need).filter(|_| self.cases >= HEAD_START_CASES)?;
        let Terms { share, fewest_cases, most_seconds } = terms(stretch, self.has_device);
        // Without a time limit, the search is taken to be half over.
        let whole = self.total + if seconds_left.is_finite() { seconds_left } else { self.total };
        let most = (share * whole / fewest_cases).min(most_seconds).min(seconds_left / 2.0);
        Some((stretch, most / self.accounts[stretch as usize].pace(pace)))
    }

    /// Without a case, the stretch is charged a little, so that it isn't asked again at once.
    pub fn offer(&mut self, stretch: Stretch, case: Option<(Candidate, f64)>) {
        let (account, share) = (&mut self.accounts[stretch as usize], terms(stretch, self.has_device).share);
        account.spent += if case.is_none() { share * (1.0 + self.total / 20.0) } else { 0.0 };
        account.waiting = case;
    }

    pub fn take_paid(&mut self, seconds_left: f64, pace: f64) -> Option<Candidate> {
        let is_paid = |stretch: &Stretch| {
            let account = &self.accounts[*stretch as usize];
            let seconds = account.waiting.as_ref().map(|(_, estimate)| estimate * account.pace(pace));
            seconds.is_some_and(|seconds| seconds <= self.credit(*stretch).min(seconds_left))
        };
        let stretch = self.possible.iter().copied().find(is_paid)?;
        self.accounts[stretch as usize].waiting.take().map(|(candidate, _)| candidate)
    }

    pub fn note_outcome(&mut self, stretch: Stretch, is_skipped: bool) {
        let skipped = &mut self.accounts[stretch as usize].skipped_in_a_row;
        *skipped = if is_skipped { *skipped + 1 } else { 0 };
        if *skipped >= MOST_SKIPPED {
            self.possible.retain(|possible| *possible != stretch);
        }
    }

    /// For every case that has run.
    pub fn charge(&mut self, stretch: Option<Stretch>, lap: Lap, pace: f64) {
        self.total += lap.seconds;
        self.cases = self.cases.saturating_add(1);
        if let Some(account) = stretch.map(|stretch| &mut self.accounts[stretch as usize]) {
            account.spent += lap.seconds;
            account.pace.note(lap, account.pace(pace));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_case_earns_no_stretch() {
        let mut stretches = Stretches::new(vec![Stretch::Far], false);
        stretches.charge(None, Lap::whole(0.01, 17.0), 1.0);
        assert!(stretches.in_need(100.0, 8.0).is_none());
        (1..HEAD_START_CASES).for_each(|_| stretches.charge(None, Lap::whole(0.01, 1.0), 1.0));
        assert!(stretches.in_need(100.0, 100.0).is_some());
    }
}
