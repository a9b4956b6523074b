//! One compiled llama.cpp: which engine reaches it, and what it can do.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError};

use sha2::{Digest, Sha256};

use super::handle::{self, WorkerSource};
use super::library::LibraryEngine;
use super::locate::{self, Parts};
use super::models::Models;
use super::tool::{Tool, ToolEngine};
use super::{Engine, adapter, child};
use crate::case::{Kind, Knob, Side};
use crate::error::{IoContext, Result, bad_input};
use crate::result::{BuildInfo, Device};
use crate::sys::host;
use crate::sys::terminal::note;
use crate::worker::RowFiles;

/// The tool doesn't tell its limit. An older build with a lower one refuses by rule, and that run is skipped.
const MAX_TOOL_SEQUENCES: u32 = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum EngineChoice {
    /// The library engine where the build allows it, and otherwise the tool engine
    #[default]
    Auto,
    /// Load the build's libllama, and see exact logits
    Library,
    /// Run the build's llama-perplexity, and read its output
    Tool,
}

/// What all the builds and engines of one command share.
pub struct Setup {
    pub cache: PathBuf,
    pub models: Models,
    pub engine: EngineChoice,
    /// Show llama.cpp's whole log.
    pub verbose: bool,
}

impl Setup {
    pub fn new(engine: EngineChoice, verbose: bool) -> Result<Arc<Setup>> {
        let cache = host::cache_folder();
        std::fs::create_dir_all(&cache).cannot("make the cache folder", &cache)?;
        Ok(Arc::new(Setup { models: Models::new(&cache), cache, engine, verbose }))
    }
}

enum Access {
    Worker(WorkerSource),
    Tool(Arc<Tool>),
}

pub struct Build {
    /// As typed, or `builtin`.
    pub name: String,
    pub devices: Vec<Device>,
    pub max_sequences: u32,
    knobs: BTreeSet<Knob>,
    system: String,
    parts: Option<Parts>,
    access: Access,
    setup: Arc<Setup>,
    info: OnceLock<BuildInfo>,
    /// How much longer than `cost` says its runs have lately taken, at worst.
    slowness: Mutex<Option<f64>>,
}

impl Build {
    pub const BUILTIN: &str = "builtin";

    /// `environment` is the side's, since variables can change which devices a build has.
    pub fn open(name: &str, environment: &BTreeMap<String, String>, setup: &Arc<Setup>) -> Result<Arc<Build>> {
        if name == Build::BUILTIN {
            if !cfg!(feature = "builtin") {
                bad_input!(
                    "this pplfuzz was compiled without a built-in llama.cpp; name a build, as in --a path/to/build"
                );
            }
            return Build::through_worker(name, WorkerSource::Builtin, None, environment, setup);
        }
        let parts = locate::locate(name)?;
        let obstacle = match (setup.engine, &parts.library, &parts.headers) {
            (EngineChoice::Tool, ..) => None,
            (_, Some(llama), Ok(headers)) => match adapter::compile(headers, &setup.cache) {
                Ok(adapter) => {
                    let source = WorkerSource::library(&parts, llama.clone(), adapter);
                    // A preloaded stranger can keep a worker from getting as far as listing its libraries.
                    return Build::through_worker(name, source, Some(parts.clone()), environment, setup)
                        .or_else(|error| parts.require_own(name, &preloaded(environment)).and(Err(error)));
                }
                Err(cause) => Some(cause),
            },
            (.., headers) => headers.clone().err(),
        };
        match (obstacle, &parts.tool) {
            (Some(cause), Some(_)) if setup.engine == EngineChoice::Library => {
                bad_input!(
                    "the library engine can't use {name}: {cause}. --engine tool runs its llama-perplexity instead"
                )
            }
            (Some(cause), None) => bad_input!(
                "the library engine can't use {name}: {cause}. Mend that, or build its llama-perplexity for the tool engine"
            ),
            (None, None) => {
                bad_input!("{name} has no llama-perplexity for the tool engine; build it, or drop --engine")
            }
            (obstacle, Some(program)) => {
                let tool = Tool::open(name, program, &parts, environment, setup)?;
                obstacle.inspect(|cause| note!("the library engine can't use {name}: {cause}"));
                Ok(Build::through_tool(name, tool, parts, setup))
            }
        }
    }

    fn through_tool(name: &str, tool: Tool, parts: Parts, setup: &Arc<Setup>) -> Arc<Build> {
        static CAVEAT: Once = Once::new();
        CAVEAT.call_once(|| {
            note!(
                "the tool engine runs llama-perplexity, and sees less than the library engine: 16-bit \
                 log-probabilities, so nothing is called `identical`, and no routes or preludes"
            )
        });
        let flags = Knob::ALL.iter().copied().filter(|knob| tool.has(*knob));
        Arc::new(Build {
            name: name.to_owned(),
            devices: tool.devices.clone(),
            max_sequences: MAX_TOOL_SEQUENCES,
            knobs: flags.chain(switches(&tool.devices, Some(&parts))).collect(),
            system: String::new(),
            parts: Some(parts),
            access: Access::Tool(Arc::new(tool)),
            setup: setup.clone(),
            info: OnceLock::new(),
            slowness: Mutex::default(),
        })
    }

    fn through_worker(
        name: &str,
        source: WorkerSource,
        parts: Option<Parts>,
        environment: &BTreeMap<String, String>,
        setup: &Arc<Setup>,
    ) -> Result<Arc<Build>> {
        let description = handle::describe(name, &source, environment, setup)?;
        let mut knobs: BTreeSet<Knob> = description.knobs.iter().filter_map(|name| Knob::named(name)).collect();
        knobs.insert(Knob::Chunks);
        knobs.extend(switches(&description.devices, parts.as_ref()));
        Ok(Arc::new(Build {
            name: name.to_owned(),
            devices: description.devices,
            max_sequences: description.max_sequences,
            knobs,
            system: description.system,
            parts,
            access: Access::Worker(source),
            setup: setup.clone(),
            info: OnceLock::new(),
            slowness: Mutex::default(),
        }))
    }

    pub fn engine(self: &Arc<Build>, files: &RowFiles) -> Box<dyn Engine> {
        match &self.access {
            Access::Worker(source) => Box::new(LibraryEngine::new(self.clone(), source.clone(), files.clone())),
            Access::Tool(tool) => Box::new(ToolEngine::new(self.clone(), tool.clone(), files.clone())),
        }
    }

    pub fn setup(&self) -> &Arc<Setup> {
        &self.setup
    }

    fn measured_slowness(&self) -> MutexGuard<'_, Option<f64>> {
        self.slowness.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn has_decoded(&self) -> bool {
        self.measured_slowness().is_some()
    }

    /// What `cost`'s estimate is multiplied by for a time limit.
    pub(super) fn slowness(&self) -> f64 {
        self.measured_slowness().unwrap_or(10.0)
    }

    pub(super) fn time_a_run(&self, seconds: f64, usual_seconds: f64) {
        let mut slowness = self.measured_slowness();
        // A worker's first run spends up to a second on starting up, which says nothing about longer ones.
        *slowness = Some((slowness.unwrap_or(1.0) * 0.95).max((seconds - 1.0) / usual_seconds).max(1.0));
    }

    pub fn has(&self, knob: Knob) -> bool {
        self.knobs.contains(&knob)
    }

    /// Whether its engine sees exact logits, and can take routes and preludes.
    pub fn is_exact(&self) -> bool {
        matches!(self.access, Access::Worker(_))
    }

    pub fn gpus(&self) -> impl Iterator<Item = &Device> {
        self.devices.iter().filter(|device| device.is_gpu)
    }

    /// The build's own llama-perplexity.
    pub fn stock_tool(&self) -> Option<&Path> {
        self.parts.as_ref()?.tool.as_deref()
    }

    /// Whether both names lead to the same files.
    pub fn is_same(&self, other: &Build) -> bool {
        let files = |build: &Build| build.parts.as_ref().map(|parts| (parts.library.clone(), parts.tool.clone()));
        files(self) == files(other)
    }

    /// Why this build can't take the side, if it can't.
    pub fn objection(&self, side: &Side) -> Option<String> {
        if let Some(flag) = side.unknown.first().filter(|_| self.is_exact()) {
            let way_out =
                if self.stock_tool().is_some() { "; --engine tool passes it on to llama-perplexity" } else { "" };
            return Some(format!("unknown flag {flag}{way_out}"));
        }
        if let Access::Tool(tool) = &self.access {
            let is_flag = |word: &&String| word.starts_with('-') && word.parse::<f64>().is_err();
            if let Some(flag) = side.unknown.iter().filter(is_flag).find(|flag| !tool.takes(&flag.replace('_', "-"))) {
                return Some(format!("unknown flag {flag}: the llama-perplexity of {} doesn't list it", self.name));
            }
        }
        let (lacking, _) =
            side.knobs.iter().find(|(knob, value)| !self.has(*knob) && knob.spec().default != Some(value))?;
        Some(format!("the build {} lacks {}; leave it out", self.name, lacking.spelling()))
    }

    /// Hashes the build's files on first use.
    pub fn info(&self) -> &BuildInfo {
        self.info.get_or_init(|| BuildInfo {
            name: self.name.clone(),
            engine: match (&self.parts, self.is_exact()) {
                (None, _) => Build::BUILTIN.into(),
                (_, true) => "library".into(),
                (_, false) => "tool".into(),
            },
            version: self.parts.as_ref().map_or("the llama.cpp in llama-cpp-sys-2 0.1.161".into(), version),
            sha256: self.parts.as_ref().map(digest).unwrap_or_default(),
            devices: self.devices.clone(),
            system: self.system.clone(),
        })
    }
}

fn preloaded(environment: &BTreeMap<String, String>) -> Vec<PathBuf> {
    let list = environment.get("LD_PRELOAD").cloned().or(std::env::var("LD_PRELOAD").ok()).unwrap_or_default();
    list.split([':', ' ']).flat_map(std::fs::canonicalize).collect()
}

/// The switches whose backend is present and, in a user's build, whose name is in its code.
fn switches(devices: &[Device], parts: Option<&Parts>) -> Vec<Knob> {
    let has_backend = |wanted: &str| {
        // The HIP and MUSA backends are the CUDA one, compiled differently.
        let is = |name: &str| name == wanted || matches!((wanted, name), ("CUDA", "ROCm" | "MUSA") | ("Metal", "MTL"));
        wanted == "CPU" || devices.iter().any(|device| is(&device.backend))
    };
    let possible = |knob: &Knob| matches!(knob.spec().kind, Kind::Switch { backend } if has_backend(backend));
    let possible: Vec<Knob> = Knob::ALL.iter().copied().filter(possible).collect();
    let Some(parts) = parts else { return possible };
    let mut found = Vec::new();
    for (path, _) in parts.stamp() {
        let Ok(mut file) = std::fs::File::open(path) else { continue };
        // Blocks overlap, so that a name across two is seen too.
        let mut block = Vec::new();
        while std::io::copy(&mut std::io::Read::take(&mut file, 1 << 20), &mut block).is_ok_and(|read| read > 0) {
            found.extend(
                possible.iter().filter(|knob| memchr::memmem::find(&block, knob.spelling().as_bytes()).is_some()),
            );
            block.drain(..block.len().saturating_sub(64));
        }
    }
    found
}

/// The build's own words, as llama.cpp's bug template asks for them.
fn version(parts: &Parts) -> String {
    let from_tool = parts.tool.as_ref().and_then(|tool| {
        let mut command = Command::new(tool);
        child::set_environment(&mut command, &BTreeMap::new());
        let log = String::from_utf8_lossy(&command.arg("--version").output().ok()?.stderr).into_owned();
        Some(log[log.find("version:")?..].trim().to_owned())
    });
    let from_cmake = || {
        let places = ["llama-config.cmake", "lib/cmake/llama/llama-config.cmake"];
        let config = places.iter().find_map(|place| std::fs::read_to_string(parts.root.join(place)).ok())?;
        let value = |key| config.lines().find_map(|line| line.strip_prefix(key)).map(|v| v.trim_matches([' ', ')']));
        Some(format!("version: {} ({})", value("set(LLAMA_BUILD_NUMBER")?, value("set(LLAMA_BUILD_COMMIT")?))
    };
    from_tool.or_else(from_cmake).unwrap_or("unknown".into())
}

fn digest(parts: &Parts) -> String {
    let mut hash = Sha256::new();
    for (path, _) in parts.stamp() {
        let _ = std::fs::File::open(path).and_then(|mut file| std::io::copy(&mut file, &mut hash));
    }
    hex::encode(hash.finalize())
}
