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

const MOST_FATAL_TRIALS: usize = 200;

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
    let (mut ready, mut fatal) = (Some(worker), BTreeSet::new());
    loop {
        let mut trial = None;
        let worker = ready.take().map_or_else(|| Worker::ready(launcher, environment), Ok);
        let answer = worker.and_then(|mut worker| {
            let answer = worker.ask(&Request::Probe { fatal: fatal.clone() }, Stage::Load, Watch::generous(), None);
            trial = worker.last_trial();
            answer
        });
        match (Stop::settle(answer)?, trial) {
            (Ok(Response::Probed(layout)), _) => {
                // A worker may have died by chance, so a field that this could have cost is sought again next time.
                let is_harmless = |trial: &String| match trial.split_once(" at ") {
                    Some((field, _)) => layout.has_field(field),
                    None => trial.starts_with("the type"),
                };
                if layout.failed.is_none() && fatal.iter().all(is_harmless) {
                    let _ = keep(&layout, &path);
                }
                return Ok(Ok(layout));
            }
            (Err(it), Some(trial)) if it.kind != FailureKind::Unsupported && fatal.len() < MOST_FATAL_TRIALS => {
                fatal.insert(trial);
            }
            (Err(failure), _) => return Ok(Err(failure.to_string())),
            (Ok(_), _) => return Ok(Err("its worker answered with nonsense".into())),
        }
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
