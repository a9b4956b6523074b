//! From a hit to a finding.

mod causes;
mod investigate;
mod minimise;
mod record;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};

use causes::{Cause, Causes};
pub use investigate::Investigation;
pub use record::Record;

use crate::case::{Case, Side};
use crate::compare::Harness;
use crate::error::{Error, Result};
use crate::result::{Comparison, Finding};
use crate::store::Findings;
use crate::target::Build;

/// What happens to a hit.
pub struct TriageOptions {
    pub findings: Findings,
    pub shrink_time: Duration,
    pub max_findings: usize,
    pub seed: u64,
    /// The sides as typed, whose variables and unknown flags a stored case doesn't get to set by itself.
    pub sides: [Side; 2],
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

pub struct Events(Sender<Event>);

impl Events {
    pub fn tell(&self, event: Event) {
        // The receiver outlives every job.
        let _ = self.0.send(event);
    }
}

/// What all the jobs of a campaign share.
pub struct Shared<'a> {
    pub builds: [Arc<Build>; 2],
    pub options: &'a TriageOptions,
    pub start: Instant,
    pub comparisons: AtomicU64,
    pub stopped: AtomicBool,
    causes: Mutex<Causes>,
    /// Unshrunk findings, each with the time that it should take.
    postponed: Mutex<Vec<(Duration, Cause)>>,
}

impl<'a> Shared<'a> {
    pub fn new(builds: [Arc<Build>; 2], options: &'a TriageOptions, start: Instant) -> Shared<'a> {
        let causes = Mutex::new(Causes::of_earlier_runs(options, &builds));
        Shared {
            builds,
            options,
            start,
            comparisons: AtomicU64::new(0),
            stopped: AtomicBool::new(false),
            causes,
            postponed: Mutex::default(),
        }
    }

    pub fn postponed(&self) -> MutexGuard<'_, Vec<(Duration, Cause)>> {
        self.postponed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn causes(&self) -> MutexGuard<'_, Causes> {
        self.causes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` on a thread for each job, and passes on their events, or `None` when they have been quiet a while.
    pub fn run_jobs(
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

/// Confirms, shrinks and saves one case, which showed `hit`.
pub fn shrink(
    builds: [Arc<Build>; 2],
    case: &Case,
    hit: &Comparison,
    options: &TriageOptions,
    start: Instant,
    observe: &mut dyn FnMut(Option<Event>),
) -> Result<()> {
    let shared = Shared::new(builds, options, start);
    let work = |job: u32, events: &Events| {
        let harness = &mut Harness::new(shared.builds.clone());
        investigate::Investigation { job, shared: &shared, harness, events }.of_given(case, hit)
    };
    shared.run_jobs(1, work, observe)
}
