//! From a hit to a finding: confirm, save, shrink, confirm from the saved files, explain, and save again.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::causes::{self, Cause, Symptom};
use super::minimise::Minimiser;
use super::{Event, Events, Shared, TriageOptions};
use crate::case::{Case, Knob, Model, Run};
use crate::compare::{Harness, Mode};
use crate::error::{Error, IoContext, Result};
use crate::result::{Comparison, Evidence, Explanation, Finding, Origin, Rate, Verdict};
use crate::shrink::{self, Size};
use crate::store::{self, LoadOptions};
use crate::sys::host;
use crate::target::{self, Build, Timeout};
use crate::{explain, report};

/// How often the best case so far is saved during a long shrink.
const CHECKPOINT_PERIOD: Duration = Duration::from_secs(10);
/// Explaining, and running the stock tool, each get the time of a shrink, and at least this.
const LEAST_EXPLAIN_TIME: Duration = Duration::from_secs(15);
const RISK: f64 = 0.005;
/// A hit whose trace takes longer than this is sorted without one.
const SORTING_TIME: Duration = Duration::from_secs(3);
/// A fault that needs a warm worker is tried after this many of the runs that came before it.
const PRELUDE_LENGTHS: [usize; 3] = [1, 8, 64];

pub struct Investigation<'a> {
    pub job: u32,
    pub shared: &'a Shared<'a>,
    pub harness: &'a mut Harness,
    pub events: &'a Events,
}

/// The one folder in which a finding's latest state lies.
struct Dossier<'a> {
    options: &'a TriageOptions,
    finding: Finding,
    path: Option<PathBuf>,
    /// Folders of finished findings, which a draft must neither overwrite nor remove.
    finished: Vec<PathBuf>,
    /// The unshrunk finding that this one grew from, which stands for the cause until this one is filed.
    resumed: Option<PathBuf>,
}

impl Dossier<'_> {
    fn save(&mut self, harness: &Harness, stock_output: Option<&str>) -> Result<PathBuf> {
        self.finding.cause = causes::describe(&self.finding);
        let path =
            self.options.findings.save(&self.finding, harness.setup(), &report::files(&self.finding, stock_output))?;
        if let Some(earlier) =
            self.path.replace(path.clone()).filter(|earlier| *earlier != path && !self.finished.contains(earlier))
        {
            self.options.findings.remove(&earlier)?;
        }
        Ok(path)
    }

    fn save_case(&mut self, harness: &mut Harness, evidence: &Evidence) -> Result<PathBuf> {
        self.finding.minimal = padded(harness, evidence)?;
        self.save(harness, None)
    }
}

fn timeout_for(fault: &Comparison) -> Timeout {
    if fault.verdict == Verdict::Hang { Timeout::Short } else { Timeout::Search }
}

fn padded(harness: &mut Harness, evidence: &Evidence) -> Result<Evidence> {
    let case = shrink::padded(&evidence.case, &mut |run| Ok(harness.tokenize(run)?.ok()))?;
    Ok(Evidence { case, ..evidence.clone() })
}

impl<'a> Investigation<'a> {
    fn doing(&self, task: &str) {
        self.events.tell(Event::Busy { job: self.job, with: Some(task.to_owned()) });
    }

    /// Looks into a hit of the search, unless its cause is known or another job is on it. `pasts` is what each side's
    /// worker ran before it. With `postpone` it is only confirmed and saved, and returned for [`Self::resume`].
    pub fn of_hit(
        &mut self,
        case: &Case,
        hit: &Comparison,
        pasts: [Vec<Run>; 2],
        postpone: bool,
    ) -> Result<Option<Cause>> {
        let sorting = self.harness.clock().after(SORTING_TIME);
        let trace = || if Symptom::needs_trace(hit) { explain::trace(self.harness, case) } else { Ok(None) };
        let trace = sorting.enforce(trace)?.flatten();
        let symptom = Symptom::of(case, hit, trace.as_ref());
        let known = self.known_cause(case, hit, &symptom)?;
        let mut postponed = None;
        if let Some(Cause { path, finding, .. }) = known.clone().filter(|cause| !cause.resumable) {
            self.shared.causes().meet(&path, &[]);
            self.events.tell(Event::Repeated { path, finding });
        } else if self.shared.causes().claim(&symptom) {
            let result = match known {
                Some(unfinished) => self.resume(unfinished).map(|()| None),
                None => self.begin(case, hit, pasts, Some(&symptom), postpone),
            };
            self.shared.causes().release(&symptom);
            self.events.tell(Event::Busy { job: self.job, with: None });
            postponed = result?;
        }
        if self.shared.causes().is_full() {
            self.shared.stopped.store(true, Ordering::Relaxed);
        }
        Ok(postponed)
    }

    fn known_cause(&mut self, case: &Case, hit: &Comparison, symptom: &Symptom) -> Result<Option<Cause>> {
        let known = self.shared.causes().all();
        let (curable, others): (Vec<_>, Vec<_>) =
            known.into_iter().partition(|cause| causes::cure(&cause.finding).is_some());
        let by_symptom = others.iter().chain(curable.iter().filter(|_| hit.failure().is_some()));
        if let Some(cause) = by_symptom.into_iter().find(|cause| cause.accounts_for(case, symptom)) {
            return Ok(Some(cause.clone()));
        }
        for cause in curable {
            // A saved `rounding` doesn't stand for anything worse.
            let is_as_bad =
                hit.verdict == Verdict::Rounding || cause.finding.minimal.comparison.verdict > Verdict::Rounding;
            let Some((knob, value)) =
                causes::cure(&cause.finding).filter(|_| is_as_bad && cause.could_also_show_as(symptom))
            else {
                continue;
            };
            let cured = case.with_knob(knob, Some(&value));
            let comparison = self.harness.compare(&cured, Mode::ReuseContext)?;
            // Without the control, any fault that comes and goes would seem cured.
            if comparison.verdict != Verdict::Skipped
                && !comparison.is_finding(&cured)
                && (hit.verdict == Verdict::Hang || self.harness.compare(case, Mode::ReuseContext)?.is_finding(case))
            {
                return Ok(Some(cause));
            }
        }
        Ok(None)
    }

    /// Looks into a case that the user gave.
    pub fn of_given(&mut self, case: &Case, hit: &Comparison) -> Result<()> {
        self.begin(case, hit, Default::default(), None, false).map(drop)
    }

    fn begin(
        &mut self,
        case: &Case,
        hit: &Comparison,
        pasts: [Vec<Run>; 2],
        symptom: Option<&Symptom>,
        postpone: bool,
    ) -> Result<Option<Cause>> {
        self.doing(&format!("confirming a {} case", hit.verdict));
        // The shrinker counts chunks, so they are spelled out.
        let chunks = hit.a.summary.chunks.len().max(hit.b.summary.chunks.len());
        let case = &match case.a.batching().chunks {
            Some(asked) if chunks == 0 || asked as usize <= chunks => case.clone(),
            _ => {
                let made =
                    self.harness.tokenize(&case.a)?.map_or(1, |tokens| case.a.batching().chunks_in(tokens.len()));
                case.with_knob(Knob::Chunks, Some(&made.max(1).to_string()))
            }
        };
        let mut dossier = self.dossier(Evidence { case: case.clone(), comparison: hit.clone(), rate: Rate::default() });
        let confirmation = self.harness.confirm(case, None)?;
        dossier.finding.minimal.rate = confirmation.rate;
        let confirmed = match confirmation.hit {
            Some(comparison) => Some(Evidence { case: case.clone(), comparison, rate: confirmation.rate }),
            None => self.with_past(case, &pasts)?,
        };
        let aliases = Vec::from_iter(symptom.cloned());
        match confirmed {
            Some(evidence) if postpone => {
                let path = dossier.save_case(self.harness, &evidence)?;
                let cause = self.shared.causes().insert(path.clone(), dossier.finding.clone(), None, &aliases);
                self.events.tell(Event::Postponed { path, finding: cause.finding.clone() });
                Ok(Some(cause))
            }
            Some(evidence) => self.pursue(dossier, evidence, &aliases).map(|()| None),
            None => self.shelve(dossier).map(|()| None),
        }
    }

    /// Shrinks a finding that this run or an earlier one left unshrunk.
    pub fn resume(&mut self, unfinished: Cause) -> Result<()> {
        let Finding { minimal, original, origin, .. } = &*unfinished.finding;
        let mut start = original.as_ref().unwrap_or(minimal).clone();
        self.restore_typed(&mut start.case);
        self.shared.causes().meet(&unfinished.path, &[]);
        let mut dossier = self.dossier(minimal.clone());
        dossier.finished.retain(|path| *path != unfinished.path);
        (dossier.path, dossier.resumed) = (Some(unfinished.path.clone()), Some(unfinished.path.clone()));
        dossier.finding.origin = origin.clone();
        let result = self.pursue(dossier, start, &Vec::from_iter(unfinished.aliases));
        self.events.tell(Event::Busy { job: self.job, with: None });
        result
    }

    /// Puts back what a stored file isn't trusted with.
    fn restore_typed(&self, case: &mut Case) {
        for (run, typed) in [&mut case.a, &mut case.b].into_iter().zip(&self.shared.options.sides) {
            (run.side.build, run.side.unknown) = (typed.build.clone(), typed.unknown.clone());
        }
    }

    fn dossier(&self, minimal: Evidence) -> Dossier<'a> {
        let Shared { builds, options, start, comparisons, .. } = self.shared;
        let origin = Origin {
            pplfuzz: env!("CARGO_PKG_VERSION").into(),
            seed: options.seed,
            comparisons: comparisons.load(Ordering::Relaxed),
            seconds: self.harness.clock().since(*start).as_secs_f64(),
        };
        let finding = Finding {
            minimal,
            amplified: None,
            original: None,
            cause: String::new(),
            fully_shrunk: false,
            builds: builds.each_ref().map(|build| build.info().clone()),
            two_builds: !builds[0].is_same(&builds[1]),
            hardware: host::hardware(),
            origin,
            pieces: Vec::new(),
            explanation: Explanation::default(),
        };
        let finished =
            self.shared.causes().all().into_iter().filter(|cause| !cause.resumable).map(|cause| cause.path).collect();
        Dossier { options, finding, path: None, finished, resumed: None }
    }

    fn confirmed(&mut self, case: &Case, like: Option<&Comparison>) -> Result<Option<Evidence>> {
        let confirmation = self.harness.confirm(case, like)?;
        Ok(confirmation.hit.map(|comparison| Evidence { case: case.clone(), comparison, rate: confirmation.rate }))
    }

    /// When a fault shows only in a warm worker, the runs before it are part of its cause.
    fn with_past(&mut self, case: &Case, pasts: &[Vec<Run>; 2]) -> Result<Option<Evidence>> {
        let mut tried = case.clone();
        for length in PRELUDE_LENGTHS {
            let mut warm = case.clone();
            for (run, past) in [&mut warm.a, &mut warm.b].into_iter().zip(pasts) {
                let earlier = &past[past.len().saturating_sub(length)..];
                run.prelude.splice(..0, earlier.iter().cloned());
            }
            if std::mem::replace(&mut tried, warm.clone()) == warm {
                continue;
            }
            self.harness.restart();
            let comparison = self.harness.compare(&warm, Mode::FreshContext)?;
            if self.harness.is_finding(&warm, &comparison)? {
                return self.confirmed(&warm, None);
            }
        }
        Ok(None)
    }

    fn shelve(&mut self, mut dossier: Dossier) -> Result<()> {
        dossier.finding.cause = causes::describe(&dossier.finding);
        let findings = &self.shared.options.findings;
        self.events.tell(Event::Unconfirmed(findings.save_unconfirmed(&dossier.finding, self.harness.setup())?));
        dossier.path.filter(|path| !dossier.finished.contains(path)).map_or(Ok(()), |path| findings.remove(&path))
    }

    fn pursue(&mut self, mut dossier: Dossier, start: Evidence, aliases: &[Symptom]) -> Result<()> {
        let twins = tempfile::tempdir().cannot("make a folder in", std::env::temp_dir())?;
        dossier.save_case(self.harness, &start)?;
        let mut completed = self.complete(&mut dossier, start.clone(), twins.path());
        if let Some(path) = dossier.resumed.take() {
            // It was confirmed once, and a rare fault's misses don't undo that.
            if matches!(completed, Ok(false)) {
                completed = dossier.save_case(self.harness, &start).map(|_| true);
            }
            self.shared.causes().forget(&path);
            self.events.tell(Event::Withdrawn(path));
        }
        match completed {
            Ok(true) => self.file(dossier, aliases),
            Ok(false) => self.shelve(dossier),
            Err(error) => {
                // Whatever stopped us, the folder holds the best case so far.
                let Dossier { path, finding, .. } = dossier;
                path.into_iter().for_each(|path| {
                    self.events.tell(Event::Found { path, finding: Box::new(finding.clone()), replaces: None })
                });
                Err(error)
            }
        }
    }

    /// Says whether a saved case showed its fault.
    fn complete(&mut self, dossier: &mut Dossier, start: Evidence, twins: &Path) -> Result<bool> {
        // Warm workers are far quicker, but what shows in them may owe something to their past.
        let mut confirmed = None;
        for isolated in [Some(false), Some(true), None] {
            match isolated {
                Some(isolated) => self.minimise(dossier, start.clone(), isolated, twins)?,
                None => {
                    (dossier.finding.amplified, dossier.finding.original, dossier.finding.fully_shrunk) =
                        (None, None, false);
                    dossier.save_case(self.harness, &start)?;
                }
            }
            confirmed = self.confirm_saved(dossier)?;
            if confirmed.is_some() {
                break;
            }
        }
        let Some(Evidence { comparison, rate, .. }) = confirmed else { return Ok(false) };
        (dossier.finding.minimal.comparison, dossier.finding.minimal.rate) = (comparison, rate);
        self.events.tell(Event::Minimal);
        if let Some(amplified) = dossier.finding.amplified.take() {
            let case = padded(self.harness, &amplified)?.case;
            dossier.finding.amplified = self.confirmed(&case, Some(&amplified.comparison))?;
        }

        self.doing("explaining");
        let time = self.shared.options.shrink_time.max(LEAST_EXPLAIN_TIME);
        self.harness.set_timeout(timeout_for(&dossier.finding.minimal.comparison));
        dossier.finding.explanation =
            explain::explain(self.harness, &dossier.finding.minimal, self.harness.clock().after(time))?;
        self.harness.set_timeout(Timeout::Full);
        dossier.finding.pieces = self.harness.pieces(&dossier.finding.minimal.case.a)?;
        let path = dossier.save(self.harness, None)?;
        let tools: Option<Vec<&Path>> = self.shared.builds.iter().map(|build| Build::stock_tool(build)).collect();
        if let Some(tools) = tools.filter(|_| dossier.finding.minimal.comparison.verdict != Verdict::Hang) {
            self.doing("running the stock tool");
            let output = target::run_script(&path.join("repro.sh"), &tools, time, self.harness.setup())?;
            dossier.save(self.harness, Some(&output))?;
        }
        Ok(true)
    }

    fn minimise(&mut self, dossier: &mut Dossier, start: Evidence, isolated: bool, twins: &Path) -> Result<()> {
        let time = self.shared.options.shrink_time;
        let (job, events, first_tokens) = (self.job, self.events, Size::of(&start.case).tokens);
        let clock = self.harness.clock().clone();
        let mut last_saved = clock.now();
        self.harness.set_timeout(if isolated { Timeout::Full } else { timeout_for(&start.comparison) });
        self.doing(&format!("shrinking {first_tokens} tokens"));
        let mut on_improved = |harness: &mut Harness, best: &Evidence| {
            let task = format!("shrinking {first_tokens} tokens, now {}", Size::of(&best.case).tokens);
            events.tell(Event::Busy { job, with: Some(task) });
            // A twin is saved only together with the case on the user's model.
            if clock.since(last_saved) >= CHECKPOINT_PERIOD && !matches!(best.case.a.model, Model::Twin(_)) {
                dossier.save_case(harness, best)?;
                last_saved = clock.now();
            }
            Ok(())
        };
        let mut minimiser = Minimiser::new(self.harness, start, isolated, clock.after(time), &mut on_improved);
        let (mut original, mut amplified) = (None, None);
        let finished = (|| {
            let mut finished = minimiser.shrink()?;
            original = minimiser.move_to_twin(twins)?;
            if original.is_some() {
                finished = minimiser.shrink()?;
            }
            amplified = minimiser.amplified(clock.after((time / 4).max(LEAST_EXPLAIN_TIME)))?;
            Ok::<bool, Error>(finished)
        })();
        let best = minimiser.best;
        dossier.finding.original = original.map(|original| padded(self.harness, &original)).transpose()?;
        (dossier.finding.amplified, dossier.finding.fully_shrunk) = (amplified, matches!(finished, Ok(true)));
        dossier.save_case(self.harness, &best)?;
        finished.map(drop)
    }

    /// The saved files are the truth, so they are what is run.
    fn confirm_saved(&mut self, dossier: &Dossier) -> Result<Option<Evidence>> {
        self.doing("confirming the saved case");
        let Some(path) = &dossier.path else { return Ok(None) };
        let meant = &dossier.finding.minimal;
        let allow_env = meant.case.runs().flat_map(|run| run.side.variables.keys().cloned()).collect();
        // Another run that shares the folder may have replaced it with its own smaller finding of the same cause.
        let mut case =
            match store::load(path, &LoadOptions { allow_env, ..LoadOptions::default() }, self.harness.setup()) {
                Err(_) if !path.exists() => meant.case.clone(),
                loaded => loaded?.minimal.case,
            };
        (case.a.side.unknown, case.b.side.unknown) =
            (meant.case.a.side.unknown.clone(), meant.case.b.side.unknown.clone());
        // Ten misses of a rare fault are no proof that shrinking lost it.
        let mut missed = 0;
        loop {
            let confirmation = self.harness.confirm(&case, Some(&meant.comparison))?;
            let rate = Rate { runs: confirmation.rate.runs + missed, ..confirmation.rate };
            if confirmation.hit.is_some() || rate.runs >= meant.rate.repeats(RISK) {
                return Ok(confirmation.hit.map(|comparison| Evidence { case, comparison, rate }));
            }
            missed = rate.runs;
        }
    }

    /// Keeps the smaller of this finding and any other with its cause.
    fn file(&mut self, dossier: Dossier, aliases: &[Symptom]) -> Result<()> {
        let Dossier { path: Some(path), finding, options, .. } = dossier else { return Ok(()) };
        let mut causes = self.shared.causes();
        // What the user asked to have shrunk is kept, whatever else is known.
        let other = causes.duplicate_of(&finding).filter(|_| !aliases.is_empty());
        let is_better = |other: &Cause| {
            !other.resumable && Size::of(&other.finding.minimal.case) <= Size::of(&finding.minimal.case)
        };
        if let Some(better) = other.clone().filter(is_better) {
            if better.path != path && causes.all().iter().all(|cause| cause.path != path) {
                options.findings.remove(&path)?;
            }
            causes.meet(&better.path, aliases);
            self.events.tell(Event::Repeated { path: better.path, finding: better.finding });
            return Ok(());
        }
        let replaces = other.map(|other| other.path).filter(|other| *other != path);
        replaces.as_ref().map(|larger| options.findings.remove(larger)).transpose()?;
        causes.insert(path.clone(), finding.clone(), replaces.as_ref(), aliases);
        self.events.tell(Event::Found { path, finding: Box::new(finding), replaces });
        Ok(())
    }
}
