//! A build's own llama-server, which takes the runs whose route is a history of requests.

mod engine;
mod process;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, OnceLock};

pub use engine::WithServer;

use super::locate::Parts;
use super::{Setup, help_of, spelling};
use crate::case::{Help, History, Knob, Run};
use crate::error::Result;

pub struct Server {
    pub program: PathBuf,
    parts: Parts,
    setup: Arc<Setup>,
    /// Asking for it may open the devices, so that waits until a server is wanted.
    help: OnceLock<Help>,
}

impl Server {
    pub fn new(program: &Path, parts: &Parts, setup: &Arc<Setup>) -> Server {
        Server { program: program.to_owned(), parts: parts.clone(), setup: setup.clone(), help: OnceLock::new() }
    }

    fn help(&self) -> Result<&Help> {
        match self.help.get() {
            Some(help) => Ok(help),
            None => help_of(&self.program.to_string_lossy(), &self.setup).map(|help| self.help.get_or_init(|| help)),
        }
    }

    fn command(&self, run: &Run, history: &History) -> Result<Command> {
        let mut command = Command::new(&self.program);
        self.parts.prepare(&mut command, &run.side.environment())?;
        command.arg("-m").arg(self.setup.models.path(&run.model)?).args(["-np", &history.slots.to_string()]);
        command.args(spelling::words(self.help()?, &run.served_side(history)));
        Ok(command)
    }

    /// A knob of the run's that the server has no flag for.
    fn lacking(&self, run: &Run) -> Result<Option<Knob>> {
        let help = self.help()?;
        let is_needed = |(knob, value): &(Knob, &str)| {
            !knob.is_switch()
                && !matches!(knob, Knob::Chunks | Knob::ParseSpecial)
                && knob.spec().default != Some(value)
        };
        Ok(run.side.knobs.iter().filter(is_needed).map(|(knob, _)| knob).find(|knob| !spelling::has(help, *knob)))
    }
}
