//! What all the jobs of a campaign share, and the threads that they run on.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_channel::{RecvTimeoutError, Sender};

use super::bugs::Bugs;
use super::{Event, Events, Hit, Unshrunk};
use crate::case::Side;
use crate::error::{Error, Result};
use crate::result::Finding;
use crate::store::Findings;
use crate::sys::Deadline;
use crate::target::Build;
use std::path::PathBuf;

/// Past the end of a campaign, a finding gets this long to be explained.
const LAST_STAGES: Duration = Duration::from_secs(4);

/// What happens to a hit.
pub struct TriageOptions {
    pub findings: Findings,
    pub shrink_time: Duration,
    pub max_findings: usize,
    pub seed: u64,
    /// The sides as typed, whose variables and unknown flags a stored case doesn't get to set by itself.
    pub sides: [Side; 2],
    /// The build that side A's is held against.
    pub base: Option<Arc<Build>>,
    /// The outlines of the findings that `--known` names.
    pub known: Vec<(PathBuf, Finding)>,
    /// Whether the user left it open what the sides differ in.
    pub any_relation: bool,
}

/// Work that waits until the search has had its share of the time.
pub enum Postponed {
    Shrinking(Box<Unshrunk>),
    /// A slow tokenizer, which takes its whole time limit to confirm.
    Confirming(Box<Hit>),
}

pub struct Shared<'a> {
    pub builds: [Arc<Build>; 2],
    pub options: &'a TriageOptions,
    pub start: Instant,
    pub comparisons: AtomicU64,
    pub stopped: AtomicBool,
    /// When `--time` and `--shrink-time` are both used up.
    pub end: Option<Instant>,
    bugs: Mutex<Bugs>,
    /// Each with the time that it should take.
    postponed: Mutex<Vec<(Duration, Postponed)>>,
}

impl<'a> Shared<'a> {
    pub fn new(
        builds: [Arc<Build>; 2],
        options: &'a TriageOptions,
        start: Instant,
        time: Option<Duration>,
    ) -> Shared<'a> {
        Shared {
            builds,
            options,
            start,
            comparisons: AtomicU64::new(0),
            stopped: AtomicBool::new(false),
            end: time.map(|time| start + time + options.shrink_time),
            bugs: Mutex::new(Bugs::new(options)),
            postponed: Mutex::default(),
        }
    }

    pub fn postponed(&self) -> MutexGuard<'_, Vec<(Duration, Postponed)>> {
        self.postponed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `time` from now, for one stage of the work on a finding, or less where the campaign ends sooner.
    pub fn allow(&self, time: Duration) -> Deadline {
        let clock = &self.builds[0].setup().clock;
        let wanted = clock.now() + time;
        clock.at(self.end.map_or(wanted, |end| wanted.min(end + LAST_STAGES)))
    }

    pub fn bugs(&self) -> MutexGuard<'_, Bugs> {
        self.bugs.lock().unwrap_or_else(PoisonError::into_inner)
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
