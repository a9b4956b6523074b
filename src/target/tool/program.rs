//! A build's llama-perplexity: what it can do, and how it spells a side.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Once};

use super::engine::ToolEngine;
use super::output;
use super::process::{Ended, Process};
use super::tokens::TokenCache;
use crate::case::{Help, Knob, Side};
use crate::error::{Result, bad_input};
use crate::model::WeightType;
use crate::result::{BuildInfo, Device, Stop};
use crate::sys::terminal::note;
use crate::sys::{Ending, host, libraries};
use crate::target::parts::{Parts, Program, Stamp};
use crate::target::setup::is_native;
use crate::target::switches;
use crate::target::watch::Watch;
use crate::target::{Capabilities, Engine, Setup, Target, spelling};

/// The tool doesn't tell its limit. An older build with a lower one refuses by rule, and that run is skipped.
const MAX_SEQUENCES: u32 = 256;
/// It reads the text byte for byte.
pub const TEXT_FLAG: &str = "-bf";
pub const SAVE_FLAG: &str = "--kl-divergence-base";

pub struct Tool {
    program: Program,
    parts: Parts,
    help: Help,
    pub(super) capabilities: Capabilities,
    pub(super) setup: Arc<Setup>,
    pub(super) tokens: TokenCache,
}

impl Tool {
    pub fn open(
        program: &Program,
        parts: &Parts,
        environment: &BTreeMap<String, String>,
        setup: &Arc<Setup>,
    ) -> Result<Tool> {
        let cpu = Device {
            name: "CPU".into(),
            description: host::hardware().cpu,
            backend: "CPU".into(),
            free_bytes: host::available_memory(),
            is_gpu: false,
        };
        let mut tool = Tool {
            program: program.clone(),
            parts: parts.clone(),
            help: Help::default(),
            capabilities: Capabilities {
                knobs: BTreeSet::new(),
                variables: switches::names_in(parts.code()),
                other_flags: None,
                devices: Vec::new(),
                is_older_fork: false,
                cpu_variants: Vec::new(),
                max_sequences: MAX_SEQUENCES,
                exact_logits: false,
                routes: false,
                tracing: false,
                architectures: Vec::new(),
                teaches: false,
                types: WeightType::ALL.iter().copied().filter(|it| is_native(it.tensor_type())).collect(),
            },
            setup: setup.clone(),
            tokens: TokenCache::new(),
        };
        if let Some(variable) = libraries::LISTING_VARIABLE {
            let mut listing = environment.clone();
            listing.insert(variable.into(), "1".into());
            let loaded = output::loaded_libraries(&tool.ask("--version", &listing)?.log);
            parts.require_own(&loaded.iter().flat_map(|path| path.canonicalize()).collect::<Vec<_>>())?;
        }
        let help = tool.ask("--help", environment)?;
        tool.help = Help::parse(&help.log);
        if let Some(needed) = ["-c", TEXT_FLAG, "--chunks", SAVE_FLAG].iter().find(|flag| !tool.takes(flag)) {
            let last_line = help.log.lines().last().unwrap_or("no message").escape_debug();
            let cause = match &help.ending {
                Ending::Exited(0) => format!("its --help lists no {needed}"),
                Ending::Exited(code) => format!("exit code {code}: {last_line}"),
                Ending::Killed { name, .. } => format!("{name}: {last_line}"),
                Ending::OutOfMemory => "out of memory".into(),
            };
            bad_input!(
                "can't use {} ({cause}). Rebuild it for this machine, or name another build",
                program.path.display()
            );
        }
        let mut devices = Vec::new();
        if tool.takes("--list-devices") {
            devices = output::devices(&tool.ask("--list-devices", environment)?.log);
        }
        devices.push(cpu);
        let flags = Knob::ALL.iter().copied().filter(|knob| spelling::has(&tool.help, *knob));
        let knobs = flags.chain(switches::knobs(&devices, &tool.capabilities.variables)).collect();
        let other_flags = Some(tool.help.flags().cloned().collect());
        tool.capabilities = Capabilities { knobs, other_flags, devices, ..tool.capabilities };
        Ok(tool)
    }

    pub fn say_what_it_lacks() {
        static SAID: Once = Once::new();
        SAID.call_once(|| {
            note!(
                "the tool engine runs llama-perplexity, and sees less than the library engine: 16-bit \
                 log-probabilities, so nothing is called `identical`, and no routes or preludes"
            )
        });
    }

    fn ask(&self, flag: &str, environment: &BTreeMap<String, String>) -> Result<Ended> {
        let mut command = self.command(&self.program, environment)?;
        command.arg(flag);
        let process = Process::start(command, b"", [None; 2], Watch::generous(), &self.setup)?;
        match Stop::settle(process.quiet().finish())? {
            Ok(ended) => Ok(ended),
            Err(failure) => bad_input!("{} {flag} never ends: {}", self.program.path.display(), failure.message),
        }
    }

    fn takes(&self, flag: &str) -> bool {
        self.help.of(flag).is_some()
    }

    fn command(&self, program: &Program, environment: &BTreeMap<String, String>) -> Result<Command> {
        let mut command = program.command();
        for name in ["LLAMA_LOG_VERBOSITY", "LLAMA_LOG_COLORS", "LLAMA_LOG_FILE"] {
            command.env_remove(name);
        }
        self.parts.prepare(&mut command, environment)?;
        Ok(command)
    }

    /// llama-perplexity on a side, without its text.
    pub(super) fn perplexity(&self, model: &Path, side: &Side, verbose: bool) -> Result<Command> {
        let mut command = self.command(&self.program, &side.environment())?;
        command.arg("-m").arg(model).args(spelling::words(&self.help, side));
        command.args(verbose.then_some("-v"));
        Ok(command)
    }

    /// The llama-tokenize beside the tool, which loads no weights, set to read a text as llama-perplexity does.
    pub(super) fn tokenizer(&self, model: &Path, side: &Side) -> Result<Option<Command>> {
        let path = self.program.path.with_file_name(format!("llama-tokenize{}", std::env::consts::EXE_SUFFIX));
        let program = Program { path, subcommand: None };
        if !program.path.is_file() {
            return Ok(None);
        }
        let mut command = self.command(&program, &side.environment())?;
        command.arg("-m").arg(model).args(["--stdin", "--ids", "--no-escape", "--no-parse-special", "--log-disable"]);
        Ok(Some(command))
    }
}

impl Target for Tool {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn stamp(&self) -> Stamp {
        self.parts.stamp.clone()
    }

    fn describe(&self) -> BuildInfo {
        BuildInfo {
            name: self.parts.name.clone(),
            engine: "tool".into(),
            version: self.parts.version(&self.setup.cache).unwrap_or("unknown".into()),
            sha256: self.parts.sha256(),
            devices: self.capabilities.devices.clone(),
            ..BuildInfo::default()
        }
    }

    fn engine(self: Arc<Self>) -> Box<dyn Engine> {
        Box::new(ToolEngine::new(self))
    }
}
