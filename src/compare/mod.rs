//! One job's two engines, and the comparison of a case on them.

mod audited;
mod confirm;
mod judge;
mod memo;
mod plain;
mod replay;
mod texts;
mod traced;

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

pub use judge::SUSPICIOUS_EXCESS;
use lru::LruCache;
pub use memo::Memo;
pub use replay::{Replayed, Showing};
pub use traced::TracedRuns;

use crate::case::{Case, Expect, Model, Relation, Run, limits, rules};
use crate::error::Result;
use crate::model::ModelFacts;
use crate::result::{
    self, Audit, Auditing, Comparison, Difference, Evidence, Failure, FailureKind, Finding, KeptRows, Position,
    RowDifference, Scores, SideResult, Stage, Stop, Verdict, rows_that_fit,
};
use crate::sys::{Clock, host, interrupt};
use crate::target::{Build, Engine, RunOptions, Setup, Timeout, tool};

/// Which of a harness's two engines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Which {
    A,
    B,
}

/// How much a comparison may cost.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Contexts are kept from case to case.
    ReuseContext,
    /// Each run gets a fresh context.
    FreshContext,
    /// Fresh contexts, and the noise is measured even where the verdict doesn't need it.
    MeasureNoise,
    /// Fresh contexts, for a caller with no use for a difference of less than this many times the limit. No runs
    /// are spent on the verdict of a fainter one, and none on an audit.
    AtLeast(f64),
}

const KNOWN_MODELS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// A run's scores, and which of its rows were asked for.
struct Kept {
    scores: Scores,
    keep: KeptRows,
}

/// Must stay on the thread that made it, since its workers end with that thread.
pub struct Harness {
    builds: [Arc<Build>; 2],
    engines: [Box<dyn Engine>; 2],
    /// What each engine ran lately, oldest first.
    recent: [VecDeque<Run>; 2],
    /// What each side's build made of a model on a plain text.
    plain_runs: LruCache<(usize, Model), SideResult>,
    /// Both sides' models must fit in this together, or each unloads for the other.
    memory: u64,
    memo: Memo,
    uses_memo: bool,
}

impl Harness {
    pub fn new(builds: [Arc<Build>; 2]) -> Harness {
        let engines = builds.each_ref().map(|build| build.engine());
        let on_devices = builds[0].capabilities().gpus().map(|device| device.free_bytes).reduce(|sum, free| sum + free);
        let memory = on_devices.unwrap_or_else(host::available_memory);
        let (recent, memo) = Default::default();
        Harness { builds, engines, recent, plain_runs: LruCache::new(KNOWN_MODELS), memory, memo, uses_memo: false }
    }

    pub fn builds(&self) -> &[Arc<Build>; 2] {
        &self.builds
    }

    pub fn is_on(&self, builds: &[Arc<Build>; 2]) -> bool {
        self.builds.iter().zip(builds).all(|(ours, theirs)| Arc::ptr_eq(ours, theirs))
    }

    pub fn setup(&self) -> &Arc<Setup> {
        self.builds[0].setup()
    }

    pub fn facts(&self, model: &Model) -> Result<ModelFacts> {
        self.setup().models.facts(model)
    }

    pub fn clock(&self) -> &Clock {
        &self.setup().clock
    }

    /// A finding on these builds.
    pub fn finding(&self, evidence: Evidence) -> Finding {
        let builds = self.builds.each_ref().map(|build| build.info().clone());
        Finding::new(evidence, builds, !self.builds[0].is_same(&self.builds[1]))
    }

    pub fn decode_time(&self) -> Duration {
        self.engines.iter().map(|engine| engine.decode_time()).sum()
    }

    /// Ends all workers, so that the next runs are in fresh processes.
    pub fn restart(&mut self) {
        [Which::A, Which::B].into_iter().for_each(|which| self.restart_side(which));
    }

    fn restart_side(&mut self, which: Which) {
        self.engines[which as usize].restart();
        self.recent[which as usize].clear();
    }

    /// Lets side B's worker start while side A's does.
    pub fn expect(&mut self, case: &Case) {
        self.engines[Which::B as usize].expect(&case.b);
    }

    pub fn set_timeout(&mut self, timeout: Timeout) {
        self.engines.iter_mut().for_each(|engine| engine.set_timeout(timeout));
    }

    /// Frees the workers' memory if the model that they ran last is large.
    pub fn restart_if_large(&mut self) -> Result<()> {
        match self.recent[0].back() {
            Some(run) if self.facts(&run.model)?.bytes > self.memory / 50 => self.restart(),
            _ => {}
        }
        Ok(())
    }

    /// What the worker that last ran `run` had run before it, oldest first, as far as a prelude can hold.
    pub fn runs_before(&self, which: Which, run: &Run) -> Vec<Run> {
        let recent = &self.recent[which as usize];
        let is_it = |other: &Run| {
            (&other.model, &other.side, &other.text, &other.route) == (&run.model, &run.side, &run.text, &run.route)
        };
        // A run's own prelude may repeat it, and so may the runs that judged it.
        let end = recent
            .iter()
            .position(is_it)
            .unwrap_or(0)
            .saturating_sub(usize::from(run.prelude.first().is_some_and(|first| !is_it(first))));
        recent
            .iter()
            .take(end)
            .filter(|earlier| earlier.side.environment() == run.side.environment())
            .cloned()
            .collect()
    }

    /// One run in a fresh context, for its scores alone.
    pub fn run(&mut self, which: Which, run: &Run) -> Result<Result<Scores, Failure>> {
        let options = RunOptions::fresh(KeptRows::Nothing);
        Ok(self.run_keeping(which, run, options)?.map(|kept| kept.scores))
    }

    /// The engine that takes the run, once there is room for its model.
    fn engine_for(&mut self, which: Which, run: &Run) -> Result<&mut dyn Engine, Stop> {
        interrupt::check()?;
        if let Some(objection) = run.in_order().find_map(|run| self.builds[which as usize].objection(&run.side)) {
            return Err(Stop::unsupported(Stage::Load, objection));
        }
        let build = &self.builds[which as usize];
        if run.in_order().any(|run| run.route.history.is_some()) && !build.has_server() {
            return Err(Stop::unsupported(
                Stage::Load,
                format!("the build {} has no llama-server for these requests", build.name),
            ));
        }
        if !matches!(run.model, Model::Generated(_)) && self.facts(&run.model)?.bytes > self.memory / 5 * 2 {
            self.engines[1 - which as usize].restart();
        }
        Ok(&mut *self.engines[which as usize])
    }

    fn run_anew(&mut self, which: Which, run: &Run, options: RunOptions) -> Result<Result<Kept, Failure>> {
        let recent = &mut self.recent[which as usize];
        // A server leaves no past in a worker.
        recent.extend(
            run.in_order()
                .filter(|run| run.route.history.is_none())
                .map(|run| Run { prelude: Vec::new(), ..run.clone() }),
        );
        recent.drain(..recent.len().saturating_sub(limits::MAX_PRELUDE_RUNS));
        let scores = Stop::settle(self.engine_for(which, run).and_then(|engine| engine.run(run, &options)))?;
        Ok(match (scores, rules::expected_refusal(run, &self.facts(&run.model)?)) {
            (Err(it), Some(rule))
                if it.stage != Stage::Decode && matches!(it.kind, FailureKind::Refused | FailureKind::Unsupported) =>
            {
                Err(Failure::new(FailureKind::Unsupported, it.stage, rule, Vec::new()))
            }
            (scores, _) => scores.map(|scores| Kept { scores, keep: options.keep }),
        })
    }

    /// `failed_a` is how side A has failed on this case already, if it has.
    fn run_both(
        &mut self,
        case: &Case,
        mode: Mode,
        keep: &KeptRows,
        failed_a: Option<Failure>,
    ) -> Result<[Result<Kept, Failure>; 2]> {
        self.expect(case);
        let fresh_context = mode != Mode::ReuseContext || case.relation == Relation::History;
        let options = RunOptions { fresh_context, keep: keep.clone(), auditing: None };
        let auditing = (case.relation == Relation::Kernels).then_some(Auditing::Nodes);
        let a = failed_a
            .map_or_else(|| self.run_keeping(Which::A, &case.a, options.clone()), |failure| Ok(Err(failure)))?;
        let b = match &a {
            // On one build any failure settles the verdict, and a second would only cost another worker.
            Err(failure)
                if case.relation != Relation::Given && (mode != Mode::MeasureNoise || failure.is_slow_tokenizer()) =>
            {
                Err(failure.clone())
            }
            _ => self.run_keeping(Which::B, &case.b, RunOptions { auditing, ..options })?,
        };
        Ok([a, b])
    }

    pub fn expectation(&self, case: &Case) -> Result<Expect> {
        Ok(rules::expectation(case, &self.facts(&case.a.model)?, self.builds[0].capabilities().backends()))
    }

    /// Why llama.cpp's own rules, or a build's lack of a knob, forbid the case.
    pub fn refusal(&self, case: &Case) -> Result<Option<String>> {
        self.obstacle(case, false)
    }

    /// With `asks_build`, a build that runs a generated model in a worker is left to say what it refuses.
    fn obstacle(&self, case: &Case, asks_build: bool) -> Result<Option<String>> {
        for (run, build) in [&case.a, &case.b].into_iter().zip(&self.builds) {
            let is_asked = asks_build && case.recipe().is_some() && build.capabilities().tracing;
            let rule = if is_asked { rules::impossibility } else { rules::refusal };
            for run in run.in_order() {
                let facts = self.facts(&run.model)?;
                // A variant of a valid model may be none, as when it grows too large in F32.
                if let (Model::Generated(recipe), 0) = (&run.model, facts.bytes) {
                    return Ok(recipe.validate().err().map(|error| error.to_string()));
                }
                let by_rule = rule(run, &facts, build.capabilities().max_sequences);
                if let Some(reason) = by_rule.or_else(|| build.objection(&run.side)) {
                    return Ok(Some(reason));
                }
            }
        }
        if let Some(obstacle) = self.audit_obstacle(Which::B, &case.b).filter(|_| case.relation == Relation::Kernels) {
            return Ok(Some(obstacle));
        }
        let (a, b) = (case.a.batching(), case.b.batching());
        Ok(((a.chunk, a.chunks) != (b.chunk, b.chunks)).then(|| "both sides need the same -c and --chunks".into()))
    }

    pub fn compare(&mut self, case: &Case, mode: Mode) -> Result<Comparison> {
        self.compare_after(case, mode, None)
    }

    /// For a case on whose model or text side A may have failed already, as while its text was made.
    pub fn compare_after(&mut self, case: &Case, mode: Mode, failed_a: Option<Failure>) -> Result<Comparison> {
        if let Some(reason) = self.obstacle(case, true)? {
            return Ok(Comparison::skipped(reason));
        }
        let results = self.run_both(case, mode, &KeptRows::Spread, failed_a)?;
        self.compare_results(case, mode, results)
    }

    /// Runs both sides once more. If they give the bits that they gave in `earlier`, its verdict stands.
    fn compare_again(&mut self, case: &Case, earlier: &Comparison) -> Result<Comparison> {
        let results = self.run_both(case, Mode::FreshContext, &KeptRows::Spread, None)?;
        let [a, b] = results.each_ref().map(side_result);
        if results.iter().all(Result::is_ok) && (&a, &b) == (&earlier.a, &earlier.b) {
            return Ok(earlier.clone());
        }
        self.compare_results(case, Mode::FreshContext, results)
    }

    fn compare_results(&mut self, case: &Case, mode: Mode, results: [Result<Kept, Failure>; 2]) -> Result<Comparison> {
        let [side_a, side_b] = results.each_ref().map(side_result);
        let mut comparison = Comparison::new(Verdict::Skipped, side_a, side_b);
        let [Ok(mut a), Ok(mut b)] = results else {
            settle_failures(&mut comparison);
            return Ok(comparison);
        };
        comparison.declined = [&a, &b].into_iter().find_map(|kept| kept.scores.declined.clone());
        if case.a.text == case.b.text && a.scores.tokens != b.scores.tokens {
            let same = a.scores.tokens.iter().zip(b.scores.tokens.iter()).take_while(|(a, b)| a == b).count();
            return Ok(Comparison {
                verdict: Verdict::Tokens,
                remark: Some(format!("the tokens part at {same}")),
                ..comparison
            });
        }
        let rows = result::comparable_rows(&a.scores, &b.scores);
        if rows.is_empty() || a.scores.vocabulary != b.scores.vocabulary {
            let reason = match (a.scores.rows.is_empty(), rows.is_empty()) {
                (true, _) => format!(
                    "the text has {} tokens, and a chunk needs {}; lower -c",
                    a.scores.tokens.len(),
                    case.chunk_tokens()
                ),
                (_, true) => "the two texts share no scored position".into(),
                _ => "the two models' vocabularies differ in size".into(),
            };
            return Ok(Comparison { remark: Some(reason), ..comparison });
        }
        let mut difference = self.difference(&a, &b)?;
        let finite = |kept: &Kept| kept.scores.rows.iter().map(|row| row.finite).collect::<Vec<_>>();
        if comparison.a.non_finite.or(comparison.b.non_finite).is_some() {
            comparison.shared = finite(&a) == finite(&b);
            return Ok(Comparison { verdict: Verdict::NonFinite, difference: Some(difference), ..comparison });
        }
        if case.relation == Relation::Kernels && comparison.wrong_node().is_none() && difference.differing > 0 {
            self.audit_fusion(case, &mut comparison)?;
        }
        if comparison.wrong_node().is_some() {
            return Ok(Comparison { verdict: Verdict::Wrong, difference: Some(difference), ..comparison });
        }
        if difference.measured < difference.compared
            && let [Ok(again_a), Ok(again_b)] =
                self.run_both(case, Mode::FreshContext, &most_moved_rows(&a, &b, rows), None)?
        {
            (a, b) = (again_a, again_b);
            // The rows that moved most give the worst position; only the evenly spread ones give a fair middle.
            let worst = self.difference(&a, &b)?;
            if worst.worst_kl > difference.worst_kl {
                difference = Difference { mean_kl: difference.mean_kl, median_kl: difference.median_kl, ..worst };
            }
        }
        match difference.differing {
            0 if a.scores.exact && b.scores.exact => comparison.verdict = Verdict::Identical,
            0 => comparison.verdict = Verdict::Indistinguishable,
            _ => self.judge(case, [&a, &b], &difference, mode, &mut comparison)?,
        }
        Ok(Comparison { difference: Some(difference), ..comparison })
    }

    /// Reads logits only where the hashes differ.
    fn difference(&self, a: &Kept, b: &Kept) -> Result<Difference> {
        let mut buffers = [a, b].map(|kept| vec![0.0; kept.scores.vocabulary]);
        let mut rows = Vec::new();
        for row in result::comparable_rows(&a.scores, &b.scores) {
            let [score_a, score_b] = [a, b].map(|kept| kept.scores.rows[row]);
            let mut size = (score_a.hash == score_b.hash).then_some((0.0, 0.0));
            let takes = [a, b].map(|kept| kept.scores.logits.takes(row));
            let is_measured = size.is_none() && score_a.finite && score_b.finite && !takes.contains(&0);
            // A row is as far off as its worst take.
            for take in (0..takes[0].max(takes[1])).filter(|_| is_measured) {
                a.scores.logits.read(row, take, &mut buffers[0])?;
                b.scores.logits.read(row, take, &mut buffers[1])?;
                if a.scores.exact != b.scores.exact {
                    tool::output::as_tool_saves(&mut buffers[usize::from(b.scores.exact)]);
                }
                let (kl, gap) = result::divergence(&buffers[0], &buffers[1]);
                size = Some(size.map_or((kl, gap), |(worst, widest): (f64, f32)| (kl.max(worst), gap.max(widest))));
            }
            rows.push(RowDifference { row, size });
        }
        let mut difference = Difference::new(&a.scores, &b.scores, &rows);
        // Exact logits never hash like the tool engine's rounded ones, so between the two only the KL tells.
        if a.scores.exact != b.scores.exact && difference.worst_kl < judge::TOOL_RESOLUTION {
            (difference.differing, difference.first) = (0, None);
        }
        Ok(difference)
    }
}

fn side_result(result: &Result<Kept, Failure>) -> SideResult {
    match result {
        Ok(Kept { scores, .. }) => {
            let non_finite = scores.rows.iter().position(|row| !row.finite).map(|row| Position::of_row(scores, row));
            let audit = scores.audit.as_ref().map(Audit::summary);
            SideResult { summary: scores.summary(), failure: None, non_finite, audit }
        }
        Err(failure) => SideResult { failure: Some(failure.clone()), ..SideResult::default() },
    }
}

fn settle_failures(comparison: &mut Comparison) {
    let failures = [&comparison.a.failure, &comparison.b.failure];
    let excuse = failures.into_iter().flatten().find(|failure| Verdict::of_failure(failure) == Verdict::Skipped);
    comparison.remark = excuse.map(ToString::to_string);
    if excuse.is_none() {
        comparison.verdict = failures.into_iter().flatten().map(Verdict::of_failure).max().unwrap_or(Verdict::Skipped);
        // Two builds word one assertion differently, so the same kind of failure at the same stage is failing alike.
        comparison.shared = matches!(failures, [Some(a), Some(b)] if (a.stage, a.kind) == (b.stage, b.kind));
    }
}

/// As many rows as fit in a file, taking those whose next token's likelihood moved most.
fn most_moved_rows(a: &Kept, b: &Kept, mut rows: Vec<usize>) -> KeptRows {
    let moved = |row: &usize| (a.scores.rows[*row].nll - b.scores.rows[*row].nll).abs();
    rows.sort_by(|x, y| moved(y).total_cmp(&moved(x)));
    rows.truncate(rows_that_fit(a.scores.vocabulary));
    rows.sort_unstable();
    KeptRows::Only(rows.into_iter().map(|row| row as u32).collect())
}

#[cfg(test)]
mod tests;
