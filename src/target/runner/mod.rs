//! A build on another machine, reached through a command such as `ssh board`. A pplfuzz there opens it as any other.

mod connection;
mod engine;
mod host;
mod protocol;
mod received;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use connection::{Connection, Trouble, garbled};
pub use host::serve_if_host;
use protocol::{Opened, Request, Response};

use super::parts::Stamp;
use super::{Capabilities, Engine, Setup, Target};
use crate::case::{Help, quote, shell};
use crate::error::{Error, Result, bad_input};
use crate::result::{BuildInfo, Stop};

/// The command that stands before a pplfuzz for that machine. It comes only from the command line.
#[derive(Clone, Debug)]
pub struct Runner {
    words: Vec<String>,
    /// With the program that answered.
    whole: Arc<OnceLock<Vec<String>>>,
}

impl PartialEq for Runner {
    fn eq(&self, other: &Runner) -> bool {
        self.words == other.words
    }
}

impl std::str::FromStr for Runner {
    type Err = String;

    fn from_str(line: &str) -> Result<Runner, String> {
        let words = Vec::from_iter(shell::split(line)?.iter().map(|word| crate::sys::host::expand_home(word)));
        if words.is_empty() {
            return Err("give a command, such as \"ssh board\"".into());
        }
        Ok(Runner { words, whole: Arc::default() })
    }
}

impl std::fmt::Display for Runner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&Vec::from_iter(self.words.iter().map(|word| quote(word))).join(" "))
    }
}

impl Runner {
    /// It may end with the program. Otherwise that is this very one, or the one on that machine's PATH.
    fn candidates(&self) -> Vec<Vec<String>> {
        let last = self.words.last().filter(|_| self.words.len() > 1).and_then(|word| word.rsplit(['/', '\\']).next());
        let as_given = last.filter(|name| name.starts_with("pplfuzz")).map(|_| self.words.clone());
        let own = std::env::current_exe().ok().and_then(|path| path.into_os_string().into_string().ok());
        let programs = own.into_iter().chain(["pplfuzz".into()]);
        as_given.into_iter().chain(programs.map(|program| [&self.words[..], &[program]].concat())).collect()
    }

    fn connect(&self, setup: &Setup) -> Result<Connection, Trouble> {
        if let Some(whole) = self.whole.get() {
            return Connection::open(whole, setup);
        }
        let mut causes = Vec::new();
        for whole in self.candidates() {
            match Connection::open(&whole, setup) {
                Err(Trouble::Lost(cause)) => causes.push(cause),
                opened => return opened.inspect(|_| drop(self.whole.set(whole))),
            }
        }
        // Where the user named the program, the first try tells most.
        let cause = if causes.len() > 2 { causes.swap_remove(0) } else { causes.pop().unwrap_or_default() };
        Err(Error::Input(format!(
            "no pplfuzz answers through the runner `{self}`: {cause}. It needs one for that machine, on its PATH or \
             as the runner's last word"
        ))
        .into())
    }

    fn error(&self, trouble: Trouble) -> Error {
        match trouble {
            Trouble::Lost(cause) => {
                Error::Unusable(format!("lost the connection through the runner `{self}`: {cause}"))
            }
            Trouble::Stop(Stop::Error(error)) => error,
            Trouble::Stop(Stop::Failed(failure)) => Error::Unusable(failure.to_string()),
        }
    }

    /// On a connection of its own.
    fn ask(&self, request: &Request, setup: &Setup) -> Result<Response> {
        self.connect(setup).and_then(|mut it| it.ask(request, None)).map_err(|trouble| self.error(trouble))
    }

    /// Of the program that a pasted command names.
    pub fn help_of(&self, program: &str, setup: &Setup) -> Result<Help> {
        match self.ask(&Request::Help { program: program.into() }, setup)? {
            Response::Help(text) => Ok(Help::parse(&text)),
            _ => Err(self.error(garbled())),
        }
    }

    /// The first of these builds that nothing on that machine is named for.
    pub fn first_missing(&self, builds: &[String], setup: &Setup) -> Result<Option<String>> {
        match self.ask(&Request::FirstMissing { builds: builds.to_vec() }, setup)? {
            Response::Missing(name) => Ok(name),
            _ => Err(self.error(garbled())),
        }
    }
}

pub struct Remote {
    pub runner: Runner,
    pub opened: Opened,
    name: String,
    environment: BTreeMap<String, String>,
    setup: Arc<Setup>,
    /// Connections that no engine is using.
    idle: Mutex<Vec<Connection>>,
    /// Of each model file.
    hashes: Mutex<BTreeMap<PathBuf, u128>>,
}

fn open_on(connection: &mut Connection, name: &str, environment: &BTreeMap<String, String>) -> Result<Opened, Trouble> {
    match connection.ask(&Request::Open { build: name.into(), environment: environment.clone() }, None)? {
        Response::Opened(opened) => Ok(*opened),
        _ => Err(garbled()),
    }
}

impl Remote {
    pub fn open(
        runner: &Runner,
        name: &str,
        environment: &BTreeMap<String, String>,
        setup: &Arc<Setup>,
    ) -> Result<Remote> {
        let mut connection = runner.connect(setup).map_err(|trouble| runner.error(trouble))?;
        let opened = open_on(&mut connection, name, environment).map_err(|trouble| runner.error(trouble))?;
        let (runner, name, environment, setup) = (runner.clone(), name.to_owned(), environment.clone(), setup.clone());
        Ok(Remote { runner, opened, name, environment, setup, idle: vec![connection].into(), hashes: Mutex::default() })
    }

    fn connection(&self) -> Result<Connection, Trouble> {
        // One ends with the thread that made it.
        while let Some(mut idle) = self.idle.lock().unwrap_or_else(PoisonError::into_inner).pop() {
            if idle.is_open() {
                return Ok(idle);
            }
        }
        let mut connection = self.runner.connect(&self.setup)?;
        self.require_same(&open_on(&mut connection, &self.name, &self.environment)?)?;
        Ok(connection)
    }

    fn require_same(&self, again: &Opened) -> Result<()> {
        if again.stamp != self.opened.stamp {
            bad_input!("{} was rebuilt while pplfuzz was using it; start again", self.name);
        }
        Ok(())
    }

    fn give_back(&self, connection: Connection) {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).push(connection);
    }

    fn hash_of(&self, model: &Path) -> Result<u128> {
        let mut known = self.hashes.lock().unwrap_or_else(PoisonError::into_inner);
        if !known.contains_key(model) {
            known.insert(model.to_owned(), received::hash_of(&received::parts_of(model)?)?);
        }
        Ok(known[model])
    }
}

impl Target for Remote {
    fn capabilities(&self) -> &Capabilities {
        &self.opened.capabilities
    }

    fn describe(&self) -> BuildInfo {
        let ask = || {
            let mut connection = self.connection().ok()?;
            let Response::Described(json) = connection.ask(&Request::Describe, None).ok()? else { return None };
            self.give_back(connection);
            serde_json::from_str(&json).ok()
        };
        // A finding is worth more than the version of its build.
        let unknown = || BuildInfo { version: "unknown".into(), ..BuildInfo::default() };
        let info = ask().or_else(ask).unwrap_or_else(unknown);
        BuildInfo { name: self.name.clone(), machine: Some(self.opened.hardware.clone()), ..info }
    }

    fn stamp(&self) -> Stamp {
        let files = self.opened.stamp.iter().map(|(path, changed)| (path.into(), *changed));
        files.chain([(self.runner.to_string().into(), None)]).collect()
    }

    fn engine(self: Arc<Self>) -> Box<dyn Engine> {
        Box::new(engine::RemoteEngine::new(self))
    }
}
