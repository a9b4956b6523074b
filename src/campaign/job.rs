//! One job's loop: draw a case, give it a text, compare, and look into what it shows.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::guide::{Draft, Guide};
use super::investigate::Investigation;
use super::{Event, Record, Search, Shared};
use crate::case::{Case, Model, Relation, Run, Text, fingerprint};
use crate::engine::{Failure, FailureKind, Patience, Stage};
use crate::error::{Error, Result};
use crate::interrupt;
use crate::lab::{Care, Health, Lab, Which};
use crate::model::{Recipe, WeightType, families};
use crate::mutate::{self, Length, Random, SEEDS, Texts};
use crate::verdict::{Comparison, Verdict};

/// Draws in a row that give no comparison, after which none ever will.
const MAX_FRUITLESS: u32 = 400;
/// On a user's model every draw loads it, so a failure counts for this many.
const USER_MODEL_FAILURE: u32 = 40;
/// While the search goes on, work on findings gets one share of this many of a job's time.
const SHARES: u32 = 3;
/// Shrinking and explaining a failure take about this many times as long as confirming it.
const SHRINK_OVER_CONFIRM: u32 = 10;
const LAST_MOMENTS: Duration = Duration::from_secs(5);
const NO_CASE: &str = "no case can be drawn: llama.cpp refuses these sides by rule, their difference means nothing to this \
                       model, or their pins ask for more than --max-tokens";
const SPARE_TOKENS: usize = 4;

pub struct Job<'a> {
    index: u32,
    shared: &'a Shared<'a>,
    search: &'a Search,
    events: &'a Sender<Event>,
    lab: Lab,
    second_lab: Lab,
    investigating: Duration,
    guide: Guide<'a>,
    texts: Texts,
    /// Cases that have their texts, and run before anything new is drawn.
    queue: VecDeque<Draft>,
    bytes_per_token: f64,
    fruitless: u32,
    last_obstacle: Error,
}

impl<'a> Job<'a> {
    pub fn new<'b>(
        index: u32,
        shared: &'a Shared<'a>,
        search: &'a Search,
        stored: impl Iterator<Item = &'b Case>,
        events: &'a Sender<Event>,
    ) -> Result<Job<'a>> {
        let mut random = Random::seed_from_u64(shared.keeping.seed);
        random.set_stream(search.shard.0 << 32 | u64::from(index));
        let mut lab = Lab::new(shared.builds.clone())?;
        lab.set_patience(Patience::Search);
        let on_this_model =
            |case: &&Case| search.models.as_ref().map_or(case.recipe().is_some(), |[a, _]| case.a.model == *a);
        let stored: Vec<Case> = stored.filter(on_this_model).cloned().collect();
        let reference = match &search.models {
            Some([model, _]) => lab.facts(model)?,
            None => Recipe::new(families()[0], WeightType::F32, 0)?.facts(),
        };
        let mut queue = VecDeque::new();
        for case in stored.iter().filter_map(|case| search.space.adopt(case)) {
            let (facts, length) = (lab.facts(&case.a.model)?, Length::of_chunk(case.chunk_tokens()));
            queue.push_back(Draft { case, facts, length, inherited: None });
        }
        // The user's texts are drawn on as often as ours, however few they are.
        let users = search.texts.iter().cycle().take(search.texts.len().max(SEEDS.len())).cloned();
        Ok(Job {
            index,
            shared,
            search,
            events,
            lab,
            second_lab: Lab::new(shared.builds.clone())?,
            investigating: Duration::ZERO,
            guide: Guide::new(search, reference, random, stored),
            texts: Texts::new(SEEDS.iter().map(|seed| Text::from(*seed)).chain(users).collect()),
            queue,
            bytes_per_token: 2.0,
            fruitless: 0,
            last_obstacle: Error::Input(NO_CASE.into()),
        })
    }

    fn tell(&self, event: Event) {
        // The receiver outlives every job.
        let _ = self.events.send(event);
    }

    fn seconds_left(&self) -> f64 {
        self.search.time.map_or(f64::INFINITY, |time| time.saturating_sub(self.shared.start.elapsed()).as_secs_f64())
    }

    pub fn run(mut self) -> Result<()> {
        let mut compared = false;
        // However short the time, a clean run has tested something.
        while !self.shared.stopped.load(Ordering::Relaxed) && (self.seconds_left() > 0.0 || !compared) {
            interrupt::check()?;
            if self.fruitless > MAX_FRUITLESS * if compared { 25 } else { 1 } {
                return Err(self.last_obstacle);
            }
            if self.shrink_postponed((self.shared.start.elapsed() / SHARES).saturating_sub(self.investigating))? {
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
            if self.step(self.search.time.filter(|_| compared).map(|time| self.shared.start + time))? {
                (compared, self.fruitless) = (true, 0);
            } else {
                self.shared.comparisons.fetch_sub(1, Ordering::Relaxed);
                self.fruitless += 1;
            }
        }
        self.lab.restart();
        // What is still unshrunk after this stays on disk, for `shrink` or the next run.
        let end = Instant::now() + self.shared.keeping.shrink_time;
        while Instant::now() < end && self.shrink_postponed(Duration::MAX)? {}
        Ok(())
    }

    /// Says whether a comparison came of it.
    fn step(&mut self, deadline: Option<Instant>) -> Result<bool> {
        let (start, decoded) = (Instant::now(), self.lab.decode_time());
        let Some(draft) = self.next_case()? else { return Ok(false) };
        let case = &draft.case;
        // A case that was begun in good time and is still running may be hanging, so it goes on to its verdict.
        let deadline = deadline.filter(|deadline| *deadline < start + LAST_MOMENTS);
        let Some(comparison) = interrupt::until(deadline, || self.lab.compare(case, Care::Search))? else {
            return Ok(false);
        };
        // A worker that died while the text was made is a verdict too, even if its successor did well.
        let aside = self
            .lab
            .failure_aside()
            .filter(|aside| aside.verdict > Verdict::Wrong && comparison.verdict <= Verdict::Rounding);
        let comparison = aside.unwrap_or(comparison);
        let searching = start.elapsed();
        self.tell(Event::Timed { searching, decoding: self.lab.decode_time() - decoded });
        if !self.counts(&draft, &comparison)? {
            return Ok(false);
        }
        self.tell(Event::Compared(Box::new(Record::new(case, &draft.facts, &comparison, searching))));
        if self.guide.learn(&draft, &comparison, searching.as_secs_f64())
            && let Some(corpus) = &self.search.corpus
        {
            corpus.add(case, self.lab.setup())?;
        }
        let sharper = self.guide.second_opinion(&draft, &comparison);
        if !comparison.is_finding(case) {
            self.queue.extend(sharper);
        } else {
            let pasts = [(Which::A, &case.a), (Which::B, &case.b)].map(|(which, run)| self.lab.runs_before(which, run));
            // What passes for rounding on coarse weights may be plainly wrong in F32, and is then better shown there.
            let sharper =
                sharper.map(|sharp| self.lab.compare(&sharp.case, Care::Search).map(|shown| (sharp.case, shown)));
            let sharper = sharper.transpose()?.filter(|(_, shown)| shown.verdict == Verdict::Wrong);
            let (case, comparison) = sharper.as_ref().map_or((case, &comparison), |(case, shown)| (case, shown));
            // Such a failure has said where it is, so it can wait. Silent faults are what the search is for.
            let postpone = comparison.failure().is_some_and(Failure::explains_itself) && self.search.time.is_some();
            let start = Instant::now();
            let postponed =
                self.investigate(|investigation| investigation.of_hit(case, comparison, pasts, postpone))?;
            self.shared.postponed().extend(postponed.map(|cause| (start.elapsed() * SHRINK_OVER_CONFIRM, cause)));
            self.guide.avoid(&draft);
        }
        Ok(true)
    }

    /// Findings need fresh workers all the time, so they get a lab of their own, and the search's workers stay warm.
    fn investigate<T>(&mut self, work: impl FnOnce(&mut Investigation) -> Result<T>) -> Result<T> {
        let (start, decoded) = (Instant::now(), self.second_lab.decode_time());
        self.lab.restart_if_large()?;
        let result = work(&mut Investigation {
            job: self.index,
            shared: self.shared,
            lab: &mut self.second_lab,
            events: self.events,
        });
        self.second_lab.restart_if_large()?;
        self.investigating += start.elapsed();
        self.tell(Event::DecodedForFinding(self.second_lab.decode_time() - decoded));
        result
    }

    /// Says whether there was one that should take no longer than `time`.
    fn shrink_postponed(&mut self, time: Duration) -> Result<bool> {
        let mut waiting = self.shared.postponed();
        let Some(index) = waiting.iter().position(|(cost, _)| *cost <= time) else { return Ok(false) };
        let (_, cause) = waiting.remove(index);
        drop(waiting);
        self.investigate(|investigation| investigation.resume(cause)).map(|()| true)
    }

    fn next_case(&mut self) -> Result<Option<Draft>> {
        if let Some(draft) = self.queue.pop_front() {
            return Ok(self.is_in_shard(&draft.case, &draft.case.a.text).then_some(draft));
        }
        let seconds_left = if self.search.runs.is_some() { f64::INFINITY } else { self.seconds_left() };
        let Some(mut draft) = self.guide.next(&self.lab.setup().models, seconds_left)? else { return Ok(None) };
        let vocabulary = self.lab.vocabulary(&draft.case.a)?;
        let tokens = draft.case.a.batching().tokens() as usize + SPARE_TOKENS;
        let bytes = (tokens as f64 * self.bytes_per_token) as usize;
        // Trying more texts for one draft is the cheap way into this shard.
        let mut attempts = 0..self.search.shard.1.saturating_mul(4);
        let mut text = loop {
            interrupt::check()?;
            if attempts.next().is_none() {
                self.guide.give_up(&draft, false);
                return Ok(None);
            }
            let random = &mut self.guide.random;
            let text = match (&draft.inherited, self.search.texts.choose(random)) {
                _ if draft.length == Length::HugeText => self.texts.compose(8, &vocabulary, random),
                (Some(inherited), _) => self.texts.mutate(inherited, &vocabulary, random),
                (_, Some(users)) if random.random_ratio(1, 4) => users.between(0, 2 * bytes).into(),
                _ => self.texts.compose(bytes, &vocabulary, random),
            };
            if self.is_in_shard(&draft.case, &text) {
                break text;
            }
        };
        if draft.length == Length::HugeText {
            text = self.texts.huge(&text, &vocabulary, &mut self.guide.random);
        }
        // A tokenizer's failure is left for the comparison to show.
        let mut run = Run { text: text.clone(), ..draft.case.a.clone() };
        for _ in 0..12 {
            let Ok(made) = self.lab.tokenize(&run)? else { break };
            if made.len() >= tokens {
                let seen = (text.len() as f64 / made.len() as f64).min(8.0);
                self.bytes_per_token += (seen * 1.3 - self.bytes_per_token) * 0.1;
                break;
            }
            text = [&text[..], &self.texts.compose(text.len().max(bytes), &vocabulary, &mut self.guide.random)]
                .concat()
                .into();
            run.text = text.clone();
        }
        let cuts_the_text = matches!(draft.case.relation, Relation::Future | Relation::Neighbour);
        let ends = if cuts_the_text { self.lab.token_ends(&run)? } else { Vec::new() };
        mutate::add_texts(&mut draft.case, &text, &ends, &mut self.guide.random);
        Ok(Some(draft))
    }

    /// Decided by parts of a case that are the same on every machine and that lengthening its text leaves alone.
    fn is_in_shard(&self, case: &Case, text: &Text) -> bool {
        let (shard, shards) = self.search.shard;
        let start = &text[..text.len().min(3)];
        shards == 1
            || fingerprint(&(case.recipe(), &case.a.side.knobs, &case.b.side.knobs, &case.b.route, start)) % shards
                == shard
    }

    /// Whether the comparison tested anything, and a failure in it isn't our model's or the user's mistake.
    fn counts(&mut self, draft: &Draft, comparison: &Comparison) -> Result<bool> {
        let case = &draft.case;
        let failures = || [&comparison.a, &comparison.b].into_iter().filter_map(|side| side.failure.as_ref());
        let is_refused_model =
            failures().any(|failure| failure.stage == Stage::Load && failure.kind == FailureKind::Refused);
        if (case.recipe().is_some() && comparison.verdict > Verdict::Wrong) || is_refused_model {
            match (self.lab.health(&case.a.model, &case.a.side)?, case.recipe()) {
                (Health::Unloadable(build), Some(recipe)) => {
                    let plain = Model::Generated(Recipe::new(&recipe.family, WeightType::F32, 0)?);
                    let whole_family = self.lab.health(&plain, &case.a.side)? != Health::Runs;
                    self.guide.give_up(draft, whole_family);
                    self.last_obstacle =
                        Error::Unusable(format!("the build {build} loads none of the generated models"));
                    self.tell(match whole_family {
                        true => Event::Unloadable { family: recipe.family.clone(), build },
                        false => {
                            Event::Skipped(format!("{build} doesn't load a generated model's type or pre-tokenizer"))
                        }
                    });
                    return Ok(false);
                }
                (Health::Unloadable(build), None) if comparison.shared => {
                    let cause = comparison.failure().map(ToString::to_string).unwrap_or_default();
                    return Err(Error::Unusable(format!("the build {build} can't load {}: {cause}", case.a.model)));
                }
                (Health::Bad, Some(_)) => {
                    self.guide.give_up(draft, false);
                    let cause = comparison.failure().map_or("NaN".into(), ToString::to_string);
                    self.last_obstacle =
                        Error::Unusable(format!("every generated model fails, even on a plain text: {cause}"));
                    self.tell(Event::Dropped);
                    return Ok(false);
                }
                _ => {}
            }
        }
        let reason = match comparison.verdict {
            Verdict::Skipped if failures().any(|failure| failure.kind == FailureKind::OutOfMemory) => {
                "a worker ran out of memory".into()
            }
            Verdict::Skipped => comparison.remark.clone().unwrap_or_default(),
            _ if comparison.shared && case.relation == Relation::Given => {
                format!(
                    "both sides failed alike: {}",
                    comparison.failure().map_or("NaN or infinity".into(), ToString::to_string)
                )
            }
            _ => return Ok(true),
        };
        let is_mistake = failures().any(|failure| failure.kind == FailureKind::Unsupported);
        self.last_obstacle = if is_mistake {
            Error::Input(reason.clone())
        } else {
            Error::Unusable(format!("nothing could be compared: {reason}"))
        };
        self.fruitless += if case.recipe().is_none() && failures().next().is_some() { USER_MODEL_FAILURE } else { 0 };
        self.fruitless += if comparison.verdict == Verdict::Hang { MAX_FRUITLESS / 3 } else { 0 };
        self.guide.learn(draft, comparison, Duration::from_millis(20).as_secs_f64());
        self.tell(Event::Skipped(reason));
        Ok(false)
    }
}
