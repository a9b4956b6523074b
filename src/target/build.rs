//! One compiled llama.cpp, and the choice of the target that reaches it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::library::Library;
use super::parts::{Parts, Stamp};
use super::runner::{Remote, Runner};
use super::server::{Server, WithServer};
use super::tool::Tool;
use super::{Capabilities, Engine, EngineChoice, Setup, Target, locate, switches};
use crate::case::{Knob, Side};
use crate::error::{Result, bad_input};
use crate::result::BuildInfo;
use crate::sys::host::{self, Hardware};
use crate::sys::terminal::note;

pub struct Build {
    /// As typed, or `builtin`.
    pub name: String,
    target: Arc<dyn Target>,
    /// Its libllama and its llama-perplexity.
    files: [Option<PathBuf>; 2],
    server: Option<Arc<Server>>,
    /// Where it lies behind a runner.
    remote: Option<Arc<Remote>>,
    setup: Arc<Setup>,
    info: OnceLock<BuildInfo>,
}

impl Build {
    pub const BUILTIN: &str = "builtin";

    pub(super) fn new(
        name: &str,
        target: impl Target + 'static,
        files: [Option<PathBuf>; 2],
        setup: &Arc<Setup>,
    ) -> Build {
        let (name, target, setup) = (name.to_owned(), Arc::new(target), setup.clone());
        Build { name, target, files, server: None, remote: None, setup, info: OnceLock::new() }
    }

    fn of_parts(target: impl Target + 'static, parts: &Parts, setup: &Arc<Setup>) -> Arc<Build> {
        let is_wanted = matches!(setup.engine, EngineChoice::Auto | EngineChoice::Server);
        let server = parts.server.as_ref().filter(|_| is_wanted).map(|it| Arc::new(Server::new(it, parts, setup)));
        Arc::new(Build {
            server,
            ..Build::new(&parts.name, target, [parts.library.clone(), parts.tool.clone().map(|it| it.path)], setup)
        })
    }

    /// `environment` is the side's, since variables can change which devices a build has.
    pub fn open(name: &str, environment: &BTreeMap<String, String>, setup: &Arc<Setup>) -> Result<Arc<Build>> {
        if name == Build::BUILTIN {
            if !cfg!(feature = "builtin") {
                bad_input!(
                    "this pplfuzz was compiled without a built-in llama.cpp; name a build, as in --a path/to/build"
                );
            }
            return match Library::open(None, environment, setup)? {
                Ok(library) => Ok(Arc::new(Build::new(name, library, [None, None], setup))),
                Err(cause) => bad_input!("can't use the built-in llama.cpp: {cause}"),
            };
        }
        let parts = locate::locate(name)?;
        let obstacle = match (setup.engine, parts.usable_library()) {
            (EngineChoice::Tool, _) => None,
            (_, Ok(llama)) => match Library::open(Some((&parts, llama)), environment, setup)? {
                Ok(library) => return Ok(Build::of_parts(library, &parts, setup)),
                Err(cause) => Some(cause),
            },
            (_, Err(cause)) => Some(cause),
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
                let tool = Tool::open(program, &parts, environment, setup)?;
                obstacle.inspect(|cause| note!("the library engine can't use {name}: {cause}"));
                Tool::say_what_it_lacks();
                Ok(Build::of_parts(tool, &parts, setup))
            }
        }
    }

    /// The first of these names that nothing on this machine has.
    pub fn first_missing(names: &[String]) -> Option<String> {
        let exists = |name: &str| name == Build::BUILTIN || Path::new(name).exists() || which::which(name).is_ok();
        names.iter().find(|name| !exists(&host::expand_home(name))).cloned()
    }

    /// With a runner, `name` is a path on that machine.
    pub fn open_through(
        runner: Option<&Runner>,
        name: &str,
        environment: &BTreeMap<String, String>,
        setup: &Arc<Setup>,
    ) -> Result<Arc<Build>> {
        let Some(runner) = runner else { return Build::open(&host::expand_home(name), environment, setup) };
        let remote = Arc::new(Remote::open(runner, name, environment, setup)?);
        let files = remote.opened.files.clone().map(|file| file.map(PathBuf::from));
        let (name, target, setup) = (name.to_owned(), remote.clone(), setup.clone());
        Ok(Arc::new(Build { name, target, files, server: None, remote: Some(remote), setup, info: OnceLock::new() }))
    }

    pub fn runner(&self) -> Option<&Runner> {
        self.remote.as_ref().map(|remote| &remote.runner)
    }

    /// Of the machine that it runs on.
    pub fn hardware(&self) -> Hardware {
        self.remote.as_ref().map_or_else(host::hardware, |remote| remote.opened.hardware.clone())
    }

    /// The same.
    pub fn available_memory(&self) -> u64 {
        self.remote.as_ref().map_or_else(host::available_memory, |remote| remote.opened.available_memory)
    }

    pub(super) fn files(&self) -> &[Option<PathBuf>; 2] {
        &self.files
    }

    pub fn engine(&self) -> Box<dyn Engine> {
        let engine = self.target.clone().engine();
        match self.server.clone() {
            Some(server) => Box::new(WithServer::new(engine, server, self.capabilities().has_gpu())),
            None => engine,
        }
    }

    /// Whether it has a llama-server that `--engine` doesn't rule out.
    pub fn has_server(&self) -> bool {
        self.server.is_some() || self.remote.as_ref().is_some_and(|remote| remote.opened.has_server)
    }

    pub fn capabilities(&self) -> &Capabilities {
        self.target.capabilities()
    }

    pub fn setup(&self) -> &Arc<Setup> {
        &self.setup
    }

    /// The build's own llama-perplexity, if that is on this machine.
    pub fn stock_tool(&self) -> Option<&Path> {
        self.files[1].as_deref().filter(|_| self.remote.is_none())
    }

    /// Changes when the build is compiled again.
    pub fn edition(&self) -> Stamp {
        self.target.stamp()
    }

    /// Whether both names lead to the same files.
    pub fn is_same(&self, other: &Build) -> bool {
        self.files == other.files && self.runner() == other.runner()
    }

    /// Why this build can't take the side, if it can't.
    pub fn objection(&self, side: &Side) -> Option<String> {
        let capabilities = self.capabilities();
        let mut flags = side.unknown.iter().filter(|word| word.starts_with('-') && word.parse::<f64>().is_err());
        let refused = match &capabilities.other_flags {
            None if self.stock_tool().is_none() => side.unknown.first().cloned(),
            None => side.unknown.first().map(|flag| format!("{flag}; --engine tool passes it on to llama-perplexity")),
            Some(taken) => (flags.find(|flag| !taken.contains(&flag.replace('_', "-"))))
                .map(|flag| format!("{flag}: the llama-perplexity of {} doesn't list it", self.name)),
        };
        let is_needed = |knob: Knob, value| knob.spec().default != Some(value) && !knob.spec().may_be_lacking;
        let lacking = side.knobs.iter().find(|(knob, value)| !capabilities.has(*knob) && is_needed(*knob, *value));
        let is_split_over_nothing = side.knobs.is(Knob::SplitMode, "tensor") && !capabilities.uses_gpu(side);
        (refused.map(|flag| format!("unknown flag {flag}")))
            .or(lacking.map(|(knob, _)| format!("the build {} lacks {}; leave it out", self.name, knob.spelling())))
            .or(is_split_over_nothing
                .then(|| format!("this side of {} has no device, which -sm tensor needs", self.name)))
    }

    pub fn info(&self) -> &BuildInfo {
        self.info.get_or_init(|| match self.remote {
            Some(_) => self.target.describe(),
            None => {
                BuildInfo { inherited: switches::inherited(&self.capabilities().variables), ..self.target.describe() }
            }
        })
    }
}
