//! The target that loads a build's libllama, or the built-in one, in worker processes.

mod adapter;
mod engine;
mod launcher;
mod worker;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use adapter::compile_adapter;
use engine::LibraryEngine;
use launcher::Launcher;
use worker::Worker;

use super::locate::{Parts, Stamp};
use super::watch::Watch;
use super::{Build, Capabilities, Engine, Setup, Target, switches};
use crate::case::Knob;
use crate::error::{Result, bad_input};
use crate::result::{BuildInfo, Stage, Stop};
use crate::sys::libraries;
use crate::worker::protocol::{Description, Request, Response};

pub struct Library {
    launcher: Launcher,
    capabilities: Capabilities,
    system: String,
    version: String,
    /// How much longer than `cost` says its runs have lately taken, at worst.
    slowness: Mutex<Option<f64>>,
}

impl Library {
    pub fn builtin(environment: &BTreeMap<String, String>, setup: &Arc<Setup>) -> Result<Library> {
        Library::through(Launcher::builtin(setup), environment)
    }

    pub fn open(
        parts: &Parts,
        llama: &Path,
        adapter: PathBuf,
        environment: &BTreeMap<String, String>,
        setup: &Arc<Setup>,
    ) -> Result<Library> {
        // A preloaded stranger can keep a worker from getting as far as listing its libraries.
        Library::through(Launcher::of_library(parts, llama, adapter, setup), environment)
            .or_else(|error| parts.require_own(&preloaded(environment)).and(Err(error)))
    }

    fn through(launcher: Launcher, environment: &BTreeMap<String, String>) -> Result<Library> {
        let Description { devices, knobs, architectures, teaches, types, max_sequences, system, version } =
            ask_what_it_has(&launcher, environment)?;
        let knobs = knobs.iter().filter_map(|name| Knob::named(name)).chain([Knob::Chunks]);
        let variables = switches::names_in(
            launcher.parts().map_or_else(|| Vec::from_iter(std::env::current_exe()), Parts::libraries),
        );
        let capabilities = Capabilities {
            knobs: knobs.chain(switches::knobs(&devices, &variables)).collect(),
            variables,
            other_flags: None,
            devices,
            max_sequences,
            exact_logits: true,
            routes: true,
            tracing: true,
            architectures,
            teaches,
            types: types.iter().filter_map(|name| name.parse().ok()).collect(),
        };
        Ok(Library { launcher, capabilities, system, version, slowness: Mutex::default() })
    }

    fn measured_slowness(&self) -> MutexGuard<'_, Option<f64>> {
        self.slowness.lock().unwrap_or_else(PoisonError::into_inner)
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
            name: self.launcher.name.clone(),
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

fn ask_what_it_has(launcher: &Launcher, environment: &BTreeMap<String, String>) -> Result<Description> {
    let answer = Worker::start(launcher, environment.clone(), false).and_then(|mut worker| {
        worker.wait_until_ready(launcher)?;
        worker.ask(&Request::Describe, Stage::Load, Watch::generous(), None)
    });
    let name = &launcher.name;
    match Stop::settle(answer)? {
        Ok(Response::Described(description)) if !description.devices.is_empty() => Ok(description),
        Ok(_) => bad_input!("the build {name} has no backend that loads on this machine"),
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
