//! The options of every command that runs a stored finding. They supply all that a file may not choose for itself.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use clap::Args;

use super::sides::Runners;
use crate::case::{Case, Side, is_variable_name, quote};
use crate::error::{Error, Result};
use crate::result::Finding;
use crate::store::{self, LoadOptions, printable};
use crate::target::{Build, Runner, Setup};

type Opened = BTreeMap<(Option<String>, String, BTreeMap<String, String>), Arc<Build>>;

#[derive(Clone, Debug, Default, Args)]
pub struct BuildOptions {
    /// The build for both sides of a one-build finding, or `builtin`
    #[arg(long, value_name = "BUILD", conflicts_with_all = ["build_a", "build_b"])]
    pub build: Option<String>,
    /// The build for side A
    #[arg(long, value_name = "BUILD")]
    pub build_a: Option<String>,
    /// The build for side B
    #[arg(long, value_name = "BUILD")]
    pub build_b: Option<String>,
    /// Each command takes these itself, since `shrink` has them among its sides.
    #[arg(skip)]
    pub runners: Runners,
    #[command(flatten)]
    pub trust: Trust,
    #[arg(skip)]
    opened: OpenBuilds,
}

/// What a side had beyond the knob table, and gets again only from the command line.
#[derive(Clone, Debug, Default, Args)]
pub struct Trust {
    /// Let the finding set this variable, which the knob table doesn't know
    #[arg(long, value_name = "NAME", value_parser = variable_name)]
    pub allow_env: Vec<String>,
    /// Flags outside the knob table for side A, which the tool engine passes on
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, value_parser = words)]
    pub flags_a: Option<Words>,
    /// The same for side B
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true, value_parser = words)]
    pub flags_b: Option<Words>,
}

#[derive(Clone, Debug)]
pub struct Words(Vec<String>);

fn words(line: &str) -> Result<Words, String> {
    crate::case::shell::split(line).map(Words)
}

fn variable_name(name: &str) -> Result<String, String> {
    if is_variable_name(name) { Ok(name.to_owned()) } else { Err("give only the variable's name".into()) }
}

/// Opening a build starts a worker, which a folder of findings shouldn't pay for each time.
#[derive(Clone, Default)]
struct OpenBuilds(Arc<Mutex<Opened>>);

impl std::fmt::Debug for OpenBuilds {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}

impl Trust {
    pub fn load_options(&self, model: Option<&Path>) -> LoadOptions {
        LoadOptions { model: model.map(Path::to_owned), allow_env: self.allow_env.clone() }
    }

    pub fn load(&self, path: &Path, model: Option<&Path>, setup: &Setup) -> Result<Finding> {
        store::load(path, &self.load_options(model), setup).map(|finding| self.with_flags(finding))
    }

    pub fn with_flags(&self, mut finding: Finding) -> Finding {
        let flags = [&self.flags_a, &self.flags_b].map(|flags| flags.clone().map_or(Vec::new(), |words| words.0));
        edit_sides(&mut finding, |which, side| side.unknown = flags[which].clone());
        finding
    }
}

/// Edits the side of every run of every variant. `edit` gets 0 for side A and 1 for side B.
fn edit_sides(finding: &mut Finding, edit: impl Fn(usize, &mut Side)) {
    for evidence in finding.evidence_mut() {
        for (which, run) in [&mut evidence.case.a, &mut evidence.case.b].into_iter().enumerate() {
            run.prelude.iter_mut().for_each(|earlier| edit(which, &mut earlier.side));
            edit(which, &mut run.side);
        }
    }
}

/// Makes the finding name the builds that it is now run on, ready to be saved again.
pub fn relabel(finding: &mut Finding, builds: &[Arc<Build>; 2]) {
    edit_sides(finding, |which, side| side.build = Some(builds[which].name.clone()));
    finding.builds = builds.each_ref().map(|build| build.info().clone());
    finding.two_builds = !builds[0].is_same(&builds[1]);
}

impl BuildOptions {
    /// `path` is the finding's, for the command that an error suggests.
    pub fn builds(&self, path: &Path, finding: &Finding, setup: &Arc<Setup>) -> Result<[Arc<Build>; 2]> {
        let recorded = finding.builds.each_ref().map(|build| build.name.as_str());
        let names = self.names(recorded, finding.two_builds).ok_or_else(|| unnamed(path, finding))?;
        self.open(names, &finding.minimal.case, setup)
    }

    /// A case without a finding runs on the builds that are named, and otherwise on the built-in one.
    pub fn builds_for_case(&self, case: &Case, setup: &Arc<Setup>) -> Result<[Arc<Build>; 2]> {
        self.open(self.names([Build::BUILTIN; 2], false).unwrap_or([Build::BUILTIN; 2]), case, setup)
    }

    fn names<'a>(&'a self, recorded: [&str; 2], two_builds: bool) -> Option<[&'a str; 2]> {
        let both = self.build.as_deref();
        if both.is_some() && two_builds {
            return None;
        }
        let name = |own: &'a Option<String>, recorded| {
            own.as_deref().or(both).or((recorded == Build::BUILTIN).then_some(Build::BUILTIN))
        };
        Some([name(&self.build_a, recorded[0])?, name(&self.build_b, recorded[1])?])
    }

    fn open(&self, names: [&str; 2], case: &Case, setup: &Arc<Setup>) -> Result<[Arc<Build>; 2]> {
        let runners = self.runners.of_sides(self.build.is_some());
        let [a, b] = [(0, &case.a), (1, &case.b)].map(|(which, run)| (runners[which], names[which], &run.side));
        Ok([self.open_one(a.0, a.1, a.2, setup)?, self.open_one(b.0, b.1, b.2, setup)?])
    }

    pub fn open_one(&self, runner: Option<&Runner>, name: &str, side: &Side, setup: &Arc<Setup>) -> Result<Arc<Build>> {
        let mut opened = self.opened.0.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (runner.map(Runner::to_string), name.to_owned(), side.environment());
        if !opened.contains_key(&key) {
            opened.insert(key.clone(), Build::open_through(runner, name, &key.2, setup)?);
        }
        Ok(opened[&key].clone())
    }
}

fn unnamed(path: &Path, finding: &Finding) -> Error {
    let [a, b] = finding.builds.each_ref().map(|build| quote(&build.name));
    let (made_on, options) = match finding.two_builds {
        true => ("two builds", format!("--build-a {a} --build-b {b}")),
        false => ("a user's build", format!("--build {a}")),
    };
    let names = finding.minimal.case.runs().flat_map(|run| run.side.variables.keys());
    let allowed: BTreeSet<_> = names.map(|name| format!(" --allow-env {name}")).collect();
    let command = std::env::args().nth(1).filter(|command| command == "shrink").unwrap_or("replay".into());
    Error::Input(printable(&format!(
        "{} was found on {made_on}, and a file never chooses code to run; name yours, as in: pplfuzz {command} {} {options}{}",
        path.display(),
        quote(&path.to_string_lossy()),
        String::from_iter(allowed),
    )))
}
