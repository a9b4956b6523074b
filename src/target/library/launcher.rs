//! Starts a worker, and connects to it over pipes.

use std::collections::BTreeMap;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::{IoContext, Result, bad_input};
use crate::sys::Child;
use crate::sys::pipe;
use crate::target::parts::Parts;
use crate::target::watch::TICK;
use crate::target::{Build, Setup, process, shaders};
use crate::worker::protocol::{self, LibraryPaths, Request};
use crate::worker::{Layout, WORKER_ARGUMENT};

pub struct Launcher {
    /// Empty until the build has been probed.
    pub layout: Layout,
    pub setup: Arc<Setup>,
    /// `None` for the built-in llama.cpp.
    library: Option<(LibraryPaths, Parts)>,
}

/// A worker that has been greeted and told to start, and whose own greeting is still to be read.
pub struct Connection {
    pub child: Child,
    pub requests: pipe::Writer,
    pub responses: BufReader<pipe::Reader>,
}

impl Launcher {
    pub fn new(build: Option<(&Parts, &Path)>, setup: &Arc<Setup>) -> Launcher {
        let library = build.map(|(parts, llama)| {
            (LibraryPaths { llama: llama.to_owned(), backend_folders: parts.library_folders.clone() }, parts.clone())
        });
        Launcher { layout: Layout::default(), setup: setup.clone(), library }
    }

    /// The build's.
    pub fn name(&self) -> &str {
        self.parts().map_or(Build::BUILTIN, |parts| &parts.name)
    }

    pub fn parts(&self) -> Option<&Parts> {
        self.library.as_ref().map(|(_, parts)| parts)
    }

    /// Returns at once.
    pub fn launch(&self, environment: &BTreeMap<String, String>, opens_devices: bool) -> Result<Connection> {
        let mut command = Child::own_program()?;
        command.arg(WORKER_ARGUMENT).envs(shaders::variables(&self.setup.cache));
        match self.parts() {
            Some(parts) => parts.prepare(&mut command, environment)?,
            None => process::set_environment(&mut command, environment),
        }
        let (child, input, output) = Child::spawn_piped(command, &self.setup.cache)?;
        let mut requests = pipe::Writer::new(input, TICK).cannot("make a pipe for", self.name())?;
        let responses = pipe::Reader::new(output, TICK).cannot("make a pipe for", self.name())?;
        let library = self.library.as_ref().map(|(paths, ..)| paths.clone());
        let start = Request::Start { library, layout: self.layout.clone(), verbose: self.setup.verbose, opens_devices };
        // If this fails, the worker is dead, and waiting for it tells why.
        let _ = protocol::greet(&mut requests).and_then(|()| protocol::send(&mut requests, &start));
        Ok(Connection { child, requests, responses: BufReader::with_capacity(128 << 10, responses) })
    }

    pub fn check_version(&self, version: u32) -> Result<()> {
        if version != protocol::VERSION {
            bad_input!(
                "the worker for {} speaks version {version} of pplfuzz's protocol, and this pplfuzz speaks {}; \
                 use the same release for both",
                self.name(),
                protocol::VERSION
            );
        }
        Ok(())
    }

    /// Fails if a worker has loaded a stranger in place of one of the build's own libraries.
    pub fn check_libraries(&self, loaded: &[PathBuf]) -> Result<()> {
        self.parts().map_or(Ok(()), |parts| parts.require_own(loaded))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_of_another_version_is_refused_with_both_numbers() {
        let launcher = Launcher::new(None, &Setup::for_test(Path::new("unused")));
        let version = protocol::greeting(&mut &b"pplfuzz worker protocol 977\n"[..]).unwrap();
        let message = launcher.check_version(version).unwrap_err().to_string();
        assert!(message.contains("version 977") && message.contains(&format!("speaks {};", protocol::VERSION)));
    }
}
