//! An oracle for tests and fuzz targets: a made-up fault, on a tokenizer that makes a token of each byte.

use super::{Hit, Oracle, Size};
use crate::case::{Case, Run};
use crate::error::Result;
use crate::result::Rate;

pub struct Fault<F> {
    shows: F,
    runs_left: u32,
    /// The first case, and each that improved on it.
    steps: Vec<Case>,
}

impl<F: FnMut(&Case) -> Option<Hit>> Fault<F> {
    pub fn new(start: &Case, runs: u32, shows: F) -> Fault<F> {
        Fault { shows, runs_left: runs, steps: vec![start.clone()] }
    }

    /// Panics if any step grew the case.
    pub fn smallest(mut self) -> Case {
        assert!(self.steps.iter().map(Size::of).is_sorted_by(|earlier, later| earlier > later), "a step grew the case");
        self.steps.remove(self.steps.len() - 1)
    }
}

impl<F: FnMut(&Case) -> Option<Hit>> Oracle for Fault<F> {
    fn run(&mut self, case: &mut Case) -> Result<Option<Hit>> {
        self.runs_left = self.runs_left.saturating_sub(1);
        let is_runnable = |run: &Run| {
            let batching = run.batching();
            run.text.len() as u64 >= batching.tokens() && run.route.fits(batching)
        };
        Ok(if case.runs().all(is_runnable) { (self.shows)(case) } else { None })
    }

    fn token_ends(&mut self, run: &Run) -> Result<Vec<usize>> {
        Ok((1..=run.text.len()).collect())
    }

    fn improved(&mut self, case: &Case, _: Rate) -> Result<()> {
        self.steps.push(case.clone());
        Ok(())
    }

    fn is_out_of_time(&self) -> bool {
        self.runs_left == 0
    }
}
