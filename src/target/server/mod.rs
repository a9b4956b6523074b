//! A build's own llama-server, which takes the runs whose route is a history of requests.

mod engine;
mod process;

use std::process::Command;
use std::sync::{Arc, OnceLock};

pub use engine::WithServer;

use super::parts::{Parts, Program};
use super::{Setup, help, spelling};
use crate::case::{Help, History, Knob, Run};
use crate::error::Result;
use crate::result::Stop;

pub struct Server {
    program: Program,
    parts: Parts,
    setup: Arc<Setup>,
    /// Asking for it may open the devices, so that waits until a server is wanted.
    help: OnceLock<Help>,
}

impl Server {
    pub fn new(program: &Program, parts: &Parts, setup: &Arc<Setup>) -> Server {
        Server { program: program.clone(), parts: parts.clone(), setup: setup.clone(), help: OnceLock::new() }
    }

    fn help(&self) -> Result<&Help> {
        match self.help.get() {
            Some(known) => Ok(known),
            None => help::text(&self.program, &self.parts, &self.setup)
                .map(|text| self.help.get_or_init(|| Help::parse(&text))),
        }
    }

    fn command(&self, run: &Run, history: &History) -> Result<Command, Stop> {
        let mut command = self.program.command();
        self.parts.prepare(&mut command, &run.side.environment())?;
        command.arg("-m").arg(self.setup.models.native_path(&run.model)?).args(["-np", &history.slots.to_string()]);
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
