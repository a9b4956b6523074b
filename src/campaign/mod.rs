//! What to try next, what to do with a hit, and when to stop.

mod budget;
mod causes;
mod coverage;
mod guide;
mod investigate;
mod job;
mod minimise;
mod obstacle;
mod tally;
mod writer;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};

pub use coverage::ground;
pub use guide::Guidance;
pub use tally::{Counts, Record, Tally};

use crate::case::{Case, Knob, Model, Side, Text};
use crate::engine::{Build, host};
use crate::error::{Error, Result};
use crate::finding::Finding;
use crate::lab::Lab;
use crate::model::ModelFacts;
use crate::mutate::{Abilities, Space};
use crate::store::{Corpus, Findings};
use crate::verdict::Comparison;
use causes::{Cause, Causes};

/// What happens to a hit.
pub struct Keeping {
    pub findings: Findings,
    pub shrink_time: Duration,
    pub max_findings: usize,
    pub seed: u64,
    /// The sides as typed, whose variables and unknown flags a stored case doesn't get to set by itself.
    pub sides: [Side; 2],
}

/// What is searched, and for how long.
pub struct Search {
    pub space: Space,
    /// Without these, models are generated.
    pub models: Option<[Model; 2]>,
    pub families: Vec<String>,
    /// Whether some generated models have activations that overflow FP16.
    pub large_activations: bool,
    pub texts: Vec<Text>,
    pub corpus: Option<Corpus>,
    pub time: Option<Duration>,
    pub runs: Option<u64>,
    pub jobs: u32,
    /// This shard, from 0, and the number of shards.
    pub shard: (u64, u64),
    pub guidance: Vec<Guidance>,
}

/// What jobs tell the thread that started them.
pub enum Event {
    Compared(Box<Record>),
    /// A case that gave no comparison, and why.
    Skipped(String),
    /// A generated model that fails on every build.
    Dropped,
    /// A generated model of this family that this build doesn't load.
    Unloadable {
        family: String,
        build: String,
    },
    /// What a job is doing other than searching, if anything.
    Busy {
        job: u32,
        with: Option<String>,
    },
    /// A finding is saved, perhaps in place of a larger one with the same cause.
    Found {
        path: PathBuf,
        finding: Box<Finding>,
        replaces: Option<PathBuf>,
    },
    /// A finding is confirmed and saved, and will be shrunk when the search has had its share of the time.
    Postponed {
        path: PathBuf,
        finding: Arc<Finding>,
    },
    /// An unshrunk finding has given way to whatever came of shrinking it.
    Withdrawn(PathBuf),
    /// A hit with the cause of a finding that is saved already.
    Repeated {
        path: PathBuf,
        finding: Arc<Finding>,
    },
    Unconfirmed(PathBuf),
    /// Time that a job has spent searching, and how much of that inside llama.cpp's decode.
    Timed {
        searching: Duration,
        decoding: Duration,
    },
    /// Time inside llama.cpp's decode while looking into a hit.
    DecodedForFinding(Duration),
    /// A smallest case is saved and confirmed; its explanation and reports are still to come.
    Minimal,
}

struct Events(Sender<Event>);

impl Events {
    fn tell(&self, event: Event) {
        // The receiver outlives every job.
        let _ = self.0.send(event);
    }
}

/// What all the jobs of a campaign share.
struct Shared<'a> {
    builds: [Arc<Build>; 2],
    keeping: &'a Keeping,
    start: Instant,
    comparisons: AtomicU64,
    stopped: AtomicBool,
    causes: Mutex<Causes>,
    /// Unshrunk findings, each with the time that it should take.
    postponed: Mutex<Vec<(Duration, Cause)>>,
}

impl<'a> Shared<'a> {
    fn new(builds: [Arc<Build>; 2], keeping: &'a Keeping, start: Instant) -> Shared<'a> {
        let causes = Mutex::new(Causes::of_earlier_runs(keeping, &builds));
        Shared {
            builds,
            keeping,
            start,
            comparisons: AtomicU64::new(0),
            stopped: AtomicBool::new(false),
            causes,
            postponed: Mutex::default(),
        }
    }

    fn postponed(&self) -> MutexGuard<'_, Vec<(Duration, Cause)>> {
        self.postponed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn causes(&self) -> MutexGuard<'_, Causes> {
        self.causes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` on a thread for each job, and passes on their events, or `None` when they have been quiet a while.
    fn run_jobs(
        &self,
        jobs: u32,
        work: impl Fn(u32, &Events) -> Result<()> + Sync,
        observe: &mut dyn FnMut(Option<Event>),
    ) -> Result<()> {
        let (sender, events) = crossbeam_channel::bounded(1024);
        let work = &work;
        std::thread::scope(|scope| {
            let start = |(job, sender): (u32, Sender<Event>)| {
                scope.spawn(move || {
                    work(job, &Events(sender)).inspect_err(|_| self.stopped.store(true, Ordering::Relaxed))
                })
            };
            let threads: Vec<_> = (0..).zip(std::iter::repeat_n(sender, jobs as usize)).map(start).collect();
            loop {
                match events.recv_timeout(Duration::from_millis(200)) {
                    Err(RecvTimeoutError::Disconnected) => break,
                    event => observe(event.ok()),
                }
            }
            let results = threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            // An interruption matters less than whatever else went wrong.
            let errors: Vec<Error> = results.filter_map(Result::err).collect();
            errors.into_iter().min_by_key(|error| matches!(error, Error::Interrupted)).map_or(Ok(()), Err)
        })
    }
}

/// Searches until the time, the runs or the findings are used up. `start` is when the command began.
pub fn fuzz(
    builds: [Arc<Build>; 2],
    search: &Search,
    keeping: &Keeping,
    start: Instant,
    observe: &mut dyn FnMut(Option<Event>),
) -> Result<()> {
    let stored = search.corpus.as_ref().map(|corpus| corpus.cases(builds[0].setup())).transpose()?.unwrap_or_default();
    let shared = Shared::new(builds, keeping, start);
    let work = |job: u32, events: &Events| {
        let own = stored.iter().skip(job as usize).step_by(search.jobs as usize);
        job::Job::new(job, &shared, search, own, events)?.run()
    };
    shared.run_jobs(search.jobs, work, observe)
}

/// Confirms, shrinks and saves one case, which showed `hit`.
pub fn shrink(
    builds: [Arc<Build>; 2],
    case: &Case,
    hit: &Comparison,
    keeping: &Keeping,
    start: Instant,
    observe: &mut dyn FnMut(Option<Event>),
) -> Result<()> {
    let shared = Shared::new(builds, keeping, start);
    let work = |job: u32, events: &Events| {
        let lab = &mut Lab::new(shared.builds.clone())?;
        investigate::Investigation { job, shared: &shared, lab, events }.of_given(case, hit)
    };
    shared.run_jobs(1, work, observe)
}

/// What both builds can do.
pub fn abilities(builds: &[Arc<Build>; 2]) -> Abilities {
    let [a, b] = builds;
    let on_both = |name: &String| b.gpus().any(|device| device.name == *name);
    Abilities {
        knobs: Knob::ALL.iter().copied().filter(|knob| a.has(*knob) && b.has(*knob)).collect::<BTreeSet<_>>(),
        gpus: a.gpus().map(|device| device.name.clone()).filter(on_both).collect(),
        max_sequences: a.max_sequences.min(b.max_sequences),
        exact: a.is_exact() && b.is_exact(),
        two_builds: !a.is_same(b),
        cores: host::default_threads(),
    }
}

/// As many jobs as the cores, the memory and the devices hold. `model` is the user's, if there is one.
pub fn default_jobs(builds: &[Arc<Build>; 2], sides: &[Side; 2], model: Option<&ModelFacts>, max_tokens: u32) -> u32 {
    // Processes take turns on a GPU, and lose more in changing over than they gain; docs/performance.md has figures.
    let uses_gpu =
        |(build, side): (&Arc<Build>, &Side)| build.gpus().next().is_some() && !side.knobs.is(Knob::Devices, "none");
    if builds.iter().zip(sides).any(uses_gpu) {
        return 1;
    }
    let pinned = sides.iter().map(|side| side.knobs.batch_threads()).max().unwrap_or(1);
    let threads = if model.is_some_and(|model| !crate::mutate::is_small(model)) { host::cores() } else { pinned };
    // A side holds its weights, a repacked copy, a chunk's logits twice over, and its compute buffers.
    let logits = model.map_or(0, |model| u64::from(model.vocabulary) * u64::from(max_tokens) * 4);
    let job_bytes = 2 * (model.map_or(0, |model| 2 * model.bytes) + logits + (512 << 20));
    u64::from(host::cores() / threads).min(host::available_memory() / job_bytes).max(1) as u32
}
