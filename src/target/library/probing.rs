//! Has workers find a build's layout, and keeps it for the next command.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hash;
use std::io::Write;
use std::path::Path;

use super::launcher::Launcher;
use super::worker::Worker;
use crate::case::fingerprint;
use crate::error::Result;
use crate::result::{FailureKind, Stage, Stop};
use crate::target::watch::Watch;
use crate::worker::Layout;
use crate::worker::protocol::{Request, Response};

const MOST_WORKERS: usize = 200;

/// `identity` changes with anything that could change the layout. `worker` is ready, and is used up.
pub fn layout(
    launcher: &Launcher,
    worker: Worker,
    environment: &BTreeMap<String, String>,
    identity: &impl Hash,
) -> Result<Result<Layout, String>> {
    let path = launcher.setup.cache.join("layouts").join(format!("{:016x}.json", fingerprint(identity)));
    if let Some(layout) = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
        return Ok(Ok(layout));
    }
    let (mut ready, mut ledger) = (Some(worker), Ledger::default());
    for _ in 0..MOST_WORKERS {
        let mut trials = Vec::new();
        let worker = ready.take().map_or_else(|| Worker::ready(launcher, environment), Ok);
        let answer = worker.and_then(|mut worker| {
            let answer =
                worker.ask(&Request::Probe { spent: ledger.spent.clone() }, Stage::Load, Watch::generous(), None);
            trials = worker.trials();
            answer
        });
        match Stop::settle(answer)? {
            Ok(Response::Probed(layout)) if layout.failed.is_none() && ledger.reopen_doubtful(&layout) => {}
            Ok(Response::Probed(layout)) => {
                if layout.failed.is_none() {
                    let _ = keep(&layout, &path);
                }
                return Ok(Ok(layout));
            }
            Err(failure) if failure.kind != FailureKind::Unsupported && !trials.is_empty() => ledger.died_after(trials),
            Err(failure) => return Ok(Err(failure.to_string())),
            Ok(_) => return Ok(Err("its worker answered with nonsense".into())),
        }
    }
    Ok(Err(format!("{MOST_WORKERS} workers died")))
}

#[derive(Default)]
struct Ledger {
    spent: BTreeSet<String>,
    fatal: Vec<String>,
    reopened: BTreeSet<String>,
}

fn field_of(trial: &str) -> Option<&str> {
    trial.split_once(" at ").map(|(field, _)| field)
}

impl Ledger {
    /// A wrong offset may spoil memory, and kill only a later trial. So the last is blamed only if no miss came before it.
    fn died_after(&mut self, mut trials: Vec<String>) {
        let is_miss = |pair: &&[String]| field_of(&pair[0]).is_some() && field_of(&pair[0]) == field_of(&pair[1]);
        let misses = Vec::from_iter(trials.windows(2).filter(is_miss).map(|pair| pair[0].clone()));
        let blamed = trials.pop().filter(|_| misses.is_empty());
        self.fatal.extend(blamed.clone());
        self.spent.extend(misses.into_iter().chain(blamed));
    }

    /// A worker may have died by chance, so a trial whose loss could have cost a field gets a second. Says if any does.
    fn reopen_doubtful(&mut self, layout: &Layout) -> bool {
        let is_harmless =
            |trial: &String| field_of(trial).map_or(trial.starts_with("the type"), |it| layout.has_field(it));
        let doubtful = self.fatal.drain(..).filter(|trial| !is_harmless(trial) && self.reopened.insert(trial.clone()));
        doubtful.filter(|trial| self.spent.remove(trial)).count() > 0
    }
}

/// It only saves time, so a failure is no error.
fn keep(layout: &Layout, path: &Path) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&serde_json::to_vec(layout)?)?;
    Ok(file.persist(path).map(drop)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trial_is_given_up_only_if_it_kills_two_workers_that_no_miss_has_touched() {
        let (mut ledger, trials) = (Ledger::default(), ["a at 0", "a at 8", "b at 4"].map(String::from));
        ledger.died_after(trials.to_vec());
        assert_eq!(Vec::from_iter(&ledger.spent), ["a at 0"]);
        for is_first in [true, false] {
            ledger.died_after(trials[1..].to_vec());
            assert_eq!(ledger.reopen_doubtful(&Layout::default()), is_first);
        }
        assert_eq!(Vec::from_iter(&ledger.spent), ["a at 0", "b at 4"]);
    }
}
