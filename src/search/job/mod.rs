//! One job's loop: draw a case, give it a text, compare, and look into what it shows.

mod hits;

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rand::{Rng, SeedableRng};

use super::Search;
use super::candidate::Candidate;
use super::learning::Learning;
use super::opening::{Opened, Opening};
use super::scheduler::{Scheduler, Took};
use super::skip::Skip;
use super::stored::Stored;
use super::texts::{TextWriter, Written};
use super::usual::{Kind, UsualNoise};
use crate::case::{Case, Expect, Relation};
use crate::compare::{Harness, Mode};
use crate::error::{Error, Result};
use crate::generate::{Length, Random, Stretch};
use crate::model::{Recipe, WeightType, families};
use crate::result::{Comparison, Failure, Verdict};
use crate::sys::{Clock, interrupt};
use crate::target::Timeout;
use crate::triage::{self, Event, Events, Postponed, Record, Shared, Triage};

/// Draws in a row that give no comparison, after which none ever will.
const MAX_FRUITLESS: u32 = 400;
/// On a user's model or a server every draw loads it, so a failure counts for this many.
const USER_MODEL_FAILURE: u32 = 40;
const OPENING_MODELS: u32 = 16;
const LAST_MOMENTS: Duration = Duration::from_secs(5);
const NO_CASE: &str = "no case can be drawn: llama.cpp refuses these sides by rule, their difference means nothing to this \
                       model, or their pins ask for more than --max-tokens";
const CLEANLY_REFUSED: &str = "the build doesn't take their settings, and said so";
/// The least that a skipped case is charged, so that a length that is always skipped has its turn end.
const SKIPPED_SECONDS: f64 = 0.02;

pub struct Job<'a> {
    index: u32,
    clock: Clock,
    shared: &'a Shared<'a>,
    search: &'a Search,
    events: &'a Events,
    harness: Harness,
    /// On side A's build and the base.
    against_base: Option<Harness>,
    triage: Triage<'a>,
    triaging: Duration,
    scheduler: Scheduler<'a>,
    learning: Learning<'a>,
    writer: TextWriter<'a>,
    usual_noise: &'a UsualNoise,
    /// Cases that have their texts, and run before anything new is drawn.
    queue: VecDeque<Candidate>,
    /// These run before even the queue, and always to their verdict.
    regressions: VecDeque<Candidate>,
    openings: VecDeque<Opening>,
    fruitless: u32,
    last_skip: Error,
}

impl<'a> Job<'a> {
    pub fn new(
        index: u32,
        shared: &'a Shared<'a>,
        search: &'a Search,
        stored: &Stored,
        usual_noise: &'a UsualNoise,
        events: &'a Events,
    ) -> Result<Job<'a>> {
        let mut random = Random::seed_from_u64(shared.options.seed);
        // Jobs begin evenly apart, so that together they are soon through each list.
        let start = (random.random::<f64>() + f64::from(index) / f64::from(search.jobs)).fract();
        random.set_stream(search.shard.0 << 32 | u64::from(index));
        let harness_on = |builds| {
            let mut harness = Harness::new(builds);
            harness.set_timeout(Timeout::Search);
            harness
        };
        let harness = harness_on(shared.builds.clone());
        let [regressions, pool] = stored.of_job(index, search.jobs);
        let writer = TextWriter::new(search);
        let reference = match &search.models {
            Some([model, _]) => harness.facts(model)?,
            None => Recipe::new(families()[0], WeightType::F32, 0)?.facts(),
        };
        let candidate = |case: Case| {
            let (facts, length) = (harness.facts(&case.a.model)?, Length::of_chunk(case.chunk_tokens()));
            Ok(Candidate::new(case, &facts, length))
        };
        let of_pool = pool.iter().filter_map(|case| search.space.adopt(case));
        let queue =
            of_pool.filter(|case| writer.is_in_shard(case, &case.a.text)).map(candidate).collect::<Result<_>>()?;
        let regressions = regressions.into_iter().map(candidate).collect::<Result<_>>()?;
        Ok(Job {
            index,
            clock: harness.clock().clone(),
            shared,
            search,
            events,
            harness,
            against_base: shared.options.base.as_ref().map(|base| harness_on([shared.builds[0].clone(), base.clone()])),
            triage: Triage::new(index, shared, events),
            triaging: Duration::ZERO,
            scheduler: Scheduler::new(search, reference, random, start, pool),
            learning: Learning::new(search),
            writer,
            usual_noise,
            queue,
            regressions,
            openings: Opening::all(search).into_iter().skip(index as usize).step_by(search.jobs as usize).collect(),
            fruitless: 0,
            last_skip: Error::Input(NO_CASE.into()),
        })
    }

    fn seconds_left(&self) -> f64 {
        self.search
            .time
            .map_or(f64::INFINITY, |time| time.saturating_sub(self.clock.since(self.shared.start)).as_secs_f64())
    }

    pub fn run(mut self) -> Result<()> {
        let mut compared = false;
        // However short the time, a clean run has tested something.
        while !self.shared.stopped.load(Ordering::Relaxed) && (self.seconds_left() > 0.0 || !compared) {
            interrupt::check()?;
            if self.shared.bugs().is_full() {
                // Shrinking may yet show a finding to be a known one, and then there is room to go on.
                match self.take_up_postponed(Duration::MAX)? {
                    true => continue,
                    false => break,
                }
            }
            if self.fruitless > MAX_FRUITLESS * if compared { 25 } else { 1 } {
                return Err(self.last_skip);
            }
            if self.use_spare_time()? {
                continue;
            }
            let is_due =
                self.learning.is_due(self.clock.since(self.shared.start)) && !self.scheduler.turns.has_newcomer();
            let swept = is_due.then(|| self.learning.next_swept()).flatten();
            if is_due && swept.is_none() {
                let family = self.learning.follow_lead(&self.clock, self.events)?;
                family.into_iter().for_each(|family| self.scheduler.turns.introduce(family));
                continue;
            }
            // A comparison is counted before it runs, so that jobs together stop at exactly `--runs`.
            let counter = &self.shared.comparisons;
            let limit = self.search.runs.unwrap_or(u64::MAX);
            if counter
                .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |done| (done < limit).then_some(done + 1))
                .is_err()
            {
                break;
            }
            let (start, triaging, is_swept) = (self.clock.now(), self.triaging, swept.is_some());
            let has_compared =
                self.step(swept, self.search.time.filter(|_| compared).map(|time| self.shared.start + time))?;
            if is_swept {
                self.learning.charge(self.clock.since(start).saturating_sub(self.triaging - triaging));
            }
            if has_compared {
                (compared, self.fruitless) = (true, 0);
                self.learning.note_comparison();
            } else {
                self.shared.comparisons.fetch_sub(1, Ordering::Relaxed);
                self.fruitless += 1;
            }
        }
        for _ in &self.regressions {
            self.events.tell(Event::Skipped("the run ended before these regression entries".into()));
        }
        for _ in &self.openings {
            self.events.tell(Event::Skipped("the run ended before these runs of the command as written".into()));
        }
        self.harnesses().for_each(Harness::restart);
        // What is still unshrunk after this stays on disk, for `shrink` or the next run.
        let end = self.shared.end.unwrap_or(self.clock.now() + self.shared.options.shrink_time);
        while self.clock.now() < end && self.take_up_postponed(Duration::MAX)? {}
        let left: Vec<_> = self.shared.postponed().drain(..).collect();
        for (_, work) in left {
            if let Postponed::Confirming(hit) = work {
                self.triage(|triage| triage.hit(*hit))?;
            }
        }
        Ok(())
    }

    fn harnesses(&mut self) -> impl Iterator<Item = &mut Harness> {
        [&mut self.harness].into_iter().chain(&mut self.against_base)
    }

    fn harness_for(&mut self, case: &Case) -> &mut Harness {
        self.against_base.as_mut().filter(|_| self.search.space.is_against_base(case)).unwrap_or(&mut self.harness)
    }

    /// Says whether a comparison came of it.
    fn step(&mut self, swept: Option<Recipe>, deadline: Option<Instant>) -> Result<bool> {
        let (start, decoded) = (self.clock.now(), self.decode_time());
        let deadline = deadline.filter(|_| self.regressions.is_empty());
        let Some((mut candidate, failure)) = self.next_case(swept)? else { return Ok(false) };
        if let Some(base) =
            self.shared.options.base.as_ref().filter(|_| self.search.space.is_against_base(&candidate.case))
        {
            let fitted = triage::fitted_to(base, &candidate.case);
            candidate.case = fitted.on_builds([&self.shared.builds[0].name, &base.name]);
        }
        let case = &candidate.case;
        // A case that was begun in good time and is still running may be hanging, so it goes on to its verdict.
        let deadline = deadline.filter(|deadline| *deadline < start + LAST_MOMENTS).map(|at| self.clock.at(at));
        let mut compare = || self.compare(&candidate, failure.clone());
        let compared = match deadline {
            Some(deadline) => deadline.enforce(compare),
            None => compare().map(Some),
        };
        if matches!(compared, Err(Error::Interrupted)) && self.shared.end.is_some_and(|end| self.clock.now() > end) {
            self.keep_unfinished(case, self.clock.since(start))?;
        }
        let Some(comparison) = compared? else { return Ok(false) };
        let searching = self.clock.since(start);
        let decoding = self.decode_time() - decoded;
        self.events.tell(Event::Timed { searching, decoding });
        if let Some(skip) = Skip::of(self.search, self.harness_for(case), case, &comparison)? {
            self.pass_over(&candidate, &comparison, skip, searching);
            return Ok(false);
        }
        let record = Record::new(case, &candidate.facts, &comparison, searching);
        let took = Took { seconds: searching.as_secs_f64(), decoding: decoding.as_secs_f64(), is_skipped: false };
        let (stretch, began) = (candidate.stretch.map(Stretch::name), (start - self.shared.start).as_secs_f64());
        self.events.tell(Event::Compared(Box::new(Record { stretch, began, decoding: took.decoding, ..record })));
        if self.scheduler.learn(&candidate, &comparison, took)
            && let Some(corpus) = &self.search.corpus
        {
            corpus.add(case, self.harness.setup())?;
        }
        // A kernel that is wrong on both sides is no difference between them, so it gets a case of its own.
        if case.relation != Relation::Given && comparison.a.wrong_node().is_some() && comparison.wrong_node().is_none()
        {
            self.queue.push_back(candidate.with_case(Case::auditing(&case.a)));
        }
        let in_f32 = self.scheduler.in_f32(&candidate, &comparison);
        if comparison.verdict.breaks(case.expect) {
            self.follow_up(case, &comparison, in_f32, searching)?;
            self.scheduler.avoid(&candidate);
        } else if let Some(in_f32) = in_f32 {
            self.queue.push_back(in_f32);
        }
        Ok(true)
    }

    fn compare(&mut self, Candidate { case, facts, .. }: &Candidate, failed_a: Option<Failure>) -> Result<Comparison> {
        let mut comparison = self.harness_for(case).compare_after(case, Mode::ReuseContext, failed_a)?;
        let uses_device = case.runs().any(|run| self.shared.builds[0].capabilities().uses_gpu(&run.side));
        let kind = Kind { uses_device, relation: Some(case.relation), weights: Some(facts.weights.clone()) };
        if self.usual_noise.stands_out(kind, &comparison)
            && self.harness_for(case).is_worth_auditing(case, &comparison)?
        {
            self.harness_for(case).audit_sides(case, &mut comparison)?;
        }
        Ok(comparison)
    }

    fn decode_time(&mut self) -> Duration {
        self.harnesses().map(|harness| harness.decode_time()).sum()
    }

    /// With the failure of a worker that was asked about its text, if there was one.
    fn next_case(&mut self, swept: Option<Recipe>) -> Result<Option<(Candidate, Option<Failure>)>> {
        if let Some(recipe) = swept {
            return self.written(Candidate::against_base(&self.search.space, recipe));
        }
        if let Some(candidate) = self.regressions.pop_front().or_else(|| self.queue.pop_front()) {
            return Ok(Some((candidate, None)));
        }
        let seconds_left = if self.search.runs.is_some() { f64::INFINITY } else { self.seconds_left() };
        if let Some(opening) = self.openings.pop_front() {
            return self.open(opening, seconds_left);
        }
        let candidate = self.scheduler.next(&self.harness.setup().models, seconds_left)?;
        candidate.map_or(Ok(None), |candidate| self.written(candidate))
    }

    fn written(&mut self, mut candidate: Candidate) -> Result<Option<(Candidate, Option<Failure>)>> {
        self.harness_for(&candidate.case).expect(&candidate.case);
        Ok(match self.writer.write(&mut candidate, &mut self.harness, &mut self.scheduler.random)? {
            Written::Done => Some((candidate, None)),
            Written::Despite(failure) => Some((candidate, Some(failure))),
            Written::OtherShard => {
                self.scheduler.give_up(&candidate, false);
                None
            }
        })
    }

    fn open(&mut self, opening: Opening, seconds_left: f64) -> Result<Option<(Candidate, Option<Failure>)>> {
        let (mut case, mut shortfall) = (None, None);
        // A generated model may not suit the command's cache types.
        for _ in 0..if self.search.models.is_some() { 1 } else { OPENING_MODELS } {
            let Some(model) = self.scheduler.any_model() else { break };
            match opening.open(self.search, model, &mut self.harness, seconds_left)? {
                Opened::Impossible(cause) => shortfall = Some(cause),
                Opened::Case { candidate, failure, cut } => {
                    (case, shortfall) = (Some((*candidate, failure)), cut);
                    break;
                }
            }
        }
        shortfall.into_iter().for_each(|reason| self.events.tell(Event::Skipped(reason)));
        Ok(case)
    }

    /// Side A can't run the candidate's model, and may have lost what the base has.
    fn ask_base_about(&mut self, candidate: &Candidate) {
        if self.search.space.has_base && !self.search.space.is_against_base(&candidate.case) {
            let case = Case { relation: Relation::Given, expect: Expect::Close, ..Case::repeating(&candidate.case.a) };
            self.queue.push_front(candidate.with_case(case));
        }
    }

    fn pass_over(&mut self, candidate: &Candidate, comparison: &Comparison, skip: Skip, searching: Duration) {
        self.last_skip = skip.error();
        let (event, whole_family) = match skip {
            Skip::Unloadable { build, is_base: true, family: Some(family) } => {
                self.scheduler.keep_from_base(candidate);
                return self.events.tell(Event::Unloadable { family, build });
            }
            Skip::Unloadable { build, family: Some(family), .. } => {
                self.ask_base_about(candidate);
                (Event::Unloadable { family, build }, true)
            }
            Skip::Unloadable { build, family: None, .. } => {
                (Event::Skipped(format!("{build} doesn't load a generated model's type or pre-tokenizer")), false)
            }
            Skip::Unfit(reason) => {
                self.ask_base_about(candidate);
                (Event::Skipped(reason), false)
            }
            Skip::Overflows => (Event::Dropped, false),
            Skip::Skipped { reason, is_mistake } => {
                let is_served = candidate.case.b.route.history.is_some();
                // Such settings are drawn on purpose, and each refusal has its own words.
                let reason = if is_mistake && candidate.case.recipe().is_some() && !is_served {
                    CLEANLY_REFUSED.into()
                } else {
                    reason
                };
                let failed_on_users_model = candidate.case.recipe().is_none() && comparison.failures().next().is_some();
                self.fruitless += if failed_on_users_model || is_served { USER_MODEL_FAILURE } else { 0 };
                self.fruitless += if comparison.verdict == Verdict::Hang { MAX_FRUITLESS / 3 } else { 0 };
                let seconds = searching.as_secs_f64().max(SKIPPED_SECONDS);
                self.scheduler.learn(candidate, comparison, Took { seconds, decoding: 0.0, is_skipped: true });
                return self.events.tell(Event::Skipped(reason));
            }
        };
        self.scheduler.give_up(candidate, whole_family);
        self.events.tell(event);
    }
}
