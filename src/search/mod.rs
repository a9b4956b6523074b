//! What to try next, and when to stop.

mod budget;
mod candidate;
mod catalog;
mod coverage;
mod job;
mod learning;
mod models;
mod opening;
mod pace;
mod reach;
mod scheduler;
mod skip;
mod stored;
mod stretches;
#[cfg(test)]
mod tests;
mod texts;
mod tokenizers;
mod totals;
mod usual;
mod warmth;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use catalog::Catalog;
pub use coverage::features;
pub use opening::Pasted;
pub use reach::Reach;
pub use scheduler::Guidance;
pub use totals::{Counts, Totals};

use crate::case::{Model, Relation, Side, Text};
use crate::error::Result;
use crate::generate::{Length, Space, Stretch};
use crate::model::{Aim, Family, ModelFacts};
use crate::store::Corpus;
use crate::sys::host;
use crate::target::Build;
use crate::triage::{Event, Events, Shared, TriageOptions};

/// Past `--time` and `--shrink-time`, all work is cut off after this. With the saving that follows, a command stays
/// within the 10 seconds that the manual promises.
const LAST_WORK: Duration = Duration::from_secs(7);
/// Processes take turns on a device, so more jobs than keep it busy only lose time in changing over. A job that waits
/// for shaders leaves it alone.
const MOST_DEVICE_JOBS: u32 = 4;
const MOST_JOBS_WITH_SHADERS: u32 = 16;
/// Except where shaders are compiled, which takes one.
const CORES_A_DEVICE_JOB: u32 = 2;
/// For about a dozen workers, on the device and off it.
const DEVICE_JOB_BYTES: u64 = 6 << 30;

/// What is searched, and for how long.
pub struct Search {
    pub space: Space,
    /// Without these, models are generated.
    pub models: Option<[Model; 2]>,
    /// Those that are known from the start.
    pub families: Vec<Family>,
    /// Where more are learned on the way.
    pub catalog: Option<Catalog>,
    /// What the buffers of one run may take.
    pub run_bytes: u64,
    pub aim: Aim,
    /// Where the search is held to some operations.
    pub reach: Option<Reach>,
    /// Whether the user chose the model or the families.
    pub are_models_named: bool,
    /// Whether some generated models have activations that overflow FP16.
    pub large_activations: bool,
    pub texts: Vec<Text>,
    /// Where side A is a pasted command, which is run as written first.
    pub pasted: Option<Pasted>,
    pub corpus: Option<Corpus>,
    pub time: Option<Duration>,
    pub runs: Option<u64>,
    pub jobs: u32,
    /// This shard, from 0, and the number of shards.
    pub shard: (u64, u64),
    pub guidance: Vec<Guidance>,
}

impl Search {
    pub fn lengths(&self) -> Vec<Length> {
        let mut lengths = self.space.lengths(self.models.as_ref().is_some_and(|[a, b]| a != b));
        // No type, shape or operation touches the tokenizer.
        lengths.retain(|length| !self.is_aimed() || *length != Length::HugeText);
        lengths
    }

    fn is_aimed(&self) -> bool {
        self.reach.is_some() || self.aim.is_narrow()
    }

    fn has_short_cases(&self) -> bool {
        self.lengths().iter().any(|length| *length < Length::Medium)
    }

    pub fn stretches(&self) -> Vec<Stretch> {
        let is_budgeted = self.guidance.contains(&Guidance::Budget);
        Stretch::ALL
            .into_iter()
            .filter(|it| is_budgeted && it.is_possible(&self.space, self.models.is_none()))
            .collect()
    }

    /// What a search that is meant for kernels left wholly unchecked, if it did.
    pub fn missed_aim(&self, totals: &Totals) -> Option<String> {
        let relations = &self.space.relations;
        match &self.reach {
            Some(reach) if relations.contains(&Relation::Kernels) && reach.ops.is_disjoint(&totals.checked_ops) => {
                Some(format!("no node of {} was checked", Vec::from_iter(reach.ops.iter().cloned()).join(" or ")))
            }
            _ => (*relations == [Relation::Kernels] && totals.checked_nodes == 0).then(|| "no node was checked".into()),
        }
    }
}

/// Searches until the time, the runs or the findings are used up. `start` is when the builds were open.
pub fn fuzz(
    builds: [Arc<Build>; 2],
    search: &Search,
    options: &TriageOptions,
    start: Instant,
    observe: &mut dyn FnMut(Option<Event>),
) -> Result<()> {
    let stored = search.corpus.as_ref().map(|corpus| corpus.cases(builds[0].setup())).transpose()?.unwrap_or_default();
    let clock = builds[0].setup().clock.clone();
    let stored = stored::Stored::new(stored, search);
    let shared = Shared::new(builds, options, start, search.time);
    let usual_noise = usual::UsualNoise::default();
    let work = |job: u32, events: &Events| {
        let run = || job::Job::new(job, &shared, search, &stored, &usual_noise, events)?.run();
        match shared.end {
            Some(end) => clock.at(end + LAST_WORK).enforce(run).map(drop),
            None => run(),
        }
    };
    shared.run_jobs(search.jobs, work, observe)
}

/// As many jobs as the cores, the memory and the devices hold. `model` is the user's, if there is one.
pub fn default_jobs(builds: &[Arc<Build>; 2], sides: &[Side; 2], model: Option<&ModelFacts>, max_tokens: u32) -> u32 {
    let uses_gpu = |(build, side): &(&Arc<Build>, &Side)| build.capabilities().uses_gpu(side);
    let on_devices = builds.iter().zip(sides).filter(uses_gpu).map(|(build, _)| device_jobs(build, model)).min();
    if let Some(jobs) = on_devices {
        return jobs;
    }
    let pinned = sides.iter().map(|side| side.knobs.batch_threads()).max().unwrap_or(1);
    let threads = if model.is_some_and(|model| !crate::generate::is_small(model)) { host::cores() } else { pinned };
    // A side holds its weights, a repacked copy, a chunk's logits twice over, and its compute buffers.
    let logits = model.map_or(0, |model| u64::from(model.vocabulary) * u64::from(max_tokens) * 4);
    let job_bytes = 2 * (model.map_or(0, |model| 2 * model.bytes) + logits + (512 << 20));
    u64::from(host::cores() / threads).min(host::available_memory() / job_bytes).max(1) as u32
}

fn device_jobs(build: &Build, model: Option<&ModelFacts>) -> u32 {
    let capabilities = build.capabilities();
    let memory = capabilities.free_device_bytes().unwrap_or(0).min(build.available_memory());
    let cores = host::cores();
    let most = match model {
        // One job keeps the device busy with such a model.
        Some(model) if !crate::generate::is_small(model) => 1,
        _ if capabilities.compiles_shaders() => MOST_JOBS_WITH_SHADERS.min(cores),
        _ => MOST_DEVICE_JOBS.min(cores / CORES_A_DEVICE_JOB),
    };
    let job_bytes = DEVICE_JOB_BYTES + 4 * model.map_or(0, |model| model.bytes);
    (memory / job_bytes).min(most.into()).max(1) as u32
}
