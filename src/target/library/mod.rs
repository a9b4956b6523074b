//! The target that loads a build's libllama, or the built-in one, in worker processes.

mod engine;
mod launcher;
mod probing;
mod worker;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use engine::LibraryEngine;
pub use engine::MAX_WORKERS;
use launcher::Launcher;
use worker::Worker;

use super::parts::{Parts, Stamp, modified};
use super::setup::is_native;
use super::shaders::Compilations;
use super::watch::Watch;
use super::{Build, Capabilities, Engine, Setup, Target, switches};
use crate::case::Knob;
use crate::error::{Result, bad_input};
use crate::model::WeightType;
use crate::result::{BuildInfo, FailureKind, Stage, Stop};
use crate::sys::libraries;
use crate::sys::terminal::note;
use crate::worker::ESSENTIAL;
use crate::worker::protocol::{Description, Request, Response};

pub struct Library {
    launcher: Launcher,
    capabilities: Capabilities,
    system: String,
    version: String,
    /// How much longer than `cost` says its runs have lately taken, at worst.
    slowness: Mutex<Option<f64>>,
    compilations: Mutex<Compilations>,
}

impl Library {
    /// Without a build and its libllama, it is the built-in one. The inner error says why the library is of no use,
    /// though the build's programs may be.
    pub fn open(
        build: Option<(&Parts, &Path)>,
        environment: &BTreeMap<String, String>,
        setup: &Arc<Setup>,
    ) -> Result<Result<Library, String>> {
        let opened = Library::through(Launcher::new(build, setup), environment);
        // A preloaded stranger can keep a worker from getting as far as listing its libraries.
        if let (Some((parts, _)), false) = (build, matches!(opened, Ok(Ok(_)))) {
            parts.require_own(&preloaded(environment))?;
        }
        opened
    }

    fn through(mut launcher: Launcher, environment: &BTreeMap<String, String>) -> Result<Result<Library, String>> {
        let (worker, has) = match ask_what_it_has(&launcher, environment)? {
            Ok(answer) => answer,
            Err(cause) => return Ok(Err(cause)),
        };
        let own_program = Vec::from_iter(std::env::current_exe());
        let files = launcher.parts().map_or(own_program.clone(), Parts::libraries);
        let states =
            files.iter().chain(&own_program).map(|it| (it, modified(it), it.metadata().map(|it| it.len()).ok()));
        let names = Vec::from_iter(has.devices.iter().map(|device| &device.name));
        let identity = (Vec::from_iter(states), environment, names, &has.system);
        launcher.layout = match probing::layout(&launcher, worker, environment, &identity)? {
            Ok(layout) => layout,
            Err(cause) => return Ok(Err(format!("its parameters can't be probed ({cause})"))),
        };
        let layout = &launcher.layout;
        match (layout.failed, ESSENTIAL.iter().find(|field| !layout.has_field(field))) {
            // A function that we call wrongly would pass for a bug.
            (Some(stage), _) if has.is_older_fork => {
                return Ok(Err(format!("it has an older API, with which {stage} fails on a small model")));
            }
            (_, Some(field)) if !layout.is_of_broken_build() => {
                return Ok(Err(format!("no field of its parameters acts as {field}")));
            }
            (Some(stage), _) => note!(
                "{} fails while {stage} with its default settings, so pplfuzz could not find all of its parameters",
                launcher.name()
            ),
            (None, _) => {}
        }
        let variables = switches::names_in(files);
        let own_knobs = [(Knob::BatchCalls, has.has_both_batch_calls), (Knob::CpuVariant, has.cpu_variants.len() > 1)];
        let knobs = Knob::ALL.iter().copied().filter(|knob| layout.has(*knob) || own_knobs.contains(&(*knob, true)));
        let has_type =
            |weights: &WeightType| layout.has_type(weights.tensor_type()) && is_native(weights.tensor_type());
        let capabilities = Capabilities {
            knobs: knobs.chain(switches::knobs(&has.devices, &variables)).collect(),
            variables,
            other_flags: None,
            devices: has.devices,
            is_older_fork: has.is_older_fork,
            cpu_variants: has.cpu_variants,
            max_sequences: has.max_sequences,
            exact_logits: true,
            routes: true,
            tracing: layout.has_field("cb_eval"),
            architectures: has.architectures,
            teaches: has.teaches && has.shows_tensors,
            types: WeightType::ALL.iter().copied().filter(has_type).collect(),
        };
        Ok(Ok(Library {
            launcher,
            capabilities,
            system: has.system,
            version: has.version,
            slowness: Mutex::default(),
            compilations: Mutex::default(),
        }))
    }

    fn measured_slowness(&self) -> MutexGuard<'_, Option<f64>> {
        self.slowness.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn compilations(&self) -> MutexGuard<'_, Compilations> {
        self.compilations.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_decoded(&self) -> bool {
        self.measured_slowness().is_some()
    }

    /// What `cost`'s estimate is multiplied by for a time limit.
    fn slowness(&self) -> f64 {
        self.measured_slowness().unwrap_or(10.0)
    }

    fn time_a_run(&self, seconds: f64, usual_seconds: f64) {
        let mut slowness = self.measured_slowness();
        // A worker's first run spends up to a second on starting up, which says nothing about longer ones.
        *slowness = Some((slowness.unwrap_or(1.0) * 0.95).max((seconds - 1.0) / usual_seconds).max(1.0));
    }
}

impl Target for Library {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn describe(&self) -> BuildInfo {
        let parts = self.launcher.parts();
        BuildInfo {
            name: self.launcher.name().into(),
            engine: if parts.is_some() { "library" } else { Build::BUILTIN }.into(),
            version: match parts.map(|parts| parts.version(&self.launcher.setup.cache)) {
                None => format!("the llama.cpp in llama-cpp-sys-2 0.1.161: {}", self.version),
                Some(Some(printed)) => printed,
                Some(None) if self.version.is_empty() => "unknown".into(),
                Some(None) => self.version.clone(),
            },
            sha256: parts.map(Parts::sha256).unwrap_or_default(),
            devices: self.capabilities.devices.clone(),
            system: self.system.clone(),
            ..BuildInfo::default()
        }
    }

    fn stamp(&self) -> Stamp {
        self.launcher.parts().map(|parts| parts.stamp.clone()).unwrap_or_default()
    }

    fn engine(self: Arc<Self>) -> Box<dyn Engine> {
        Box::new(LibraryEngine::new(self))
    }
}

/// With the worker that answered.
fn ask_what_it_has(
    launcher: &Launcher,
    environment: &BTreeMap<String, String>,
) -> Result<Result<(Worker, Description), String>> {
    let answer = Worker::ready(launcher, environment)
        .and_then(|mut worker| Ok((worker.ask(&Request::Describe, Stage::Load, Watch::generous(), None)?, worker)));
    let name = launcher.name();
    match Stop::settle(answer)? {
        Ok((Response::Described(description), worker)) if !description.devices.is_empty() => {
            Ok(Ok((worker, description)))
        }
        Ok(_) => bad_input!("the build {name} has no backend that loads on this machine"),
        Err(failure) if failure.kind == FailureKind::Unsupported => Ok(Err(failure.message)),
        Err(failure) => {
            let cause =
                failure.log.last().map_or(failure.message.clone(), |last| format!("{}: {last}", failure.message));
            bad_input!("can't load the build {name}: {cause}. Rebuild it for this machine, or try --engine tool")
        }
    }
}

fn preloaded(environment: &BTreeMap<String, String>) -> Vec<PathBuf> {
    let list = environment
        .get(libraries::PRELOAD_VARIABLE)
        .cloned()
        .or(std::env::var(libraries::PRELOAD_VARIABLE).ok())
        .unwrap_or_default();
    list.split([':', ' ']).flat_map(std::fs::canonicalize).collect()
}
