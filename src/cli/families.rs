//! From the names of families to the families, with the user's help for keys that pplfuzz doesn't know.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use crate::error::{Error, Result, bad_input};
use crate::learn::{Hints, LeftOut, Teacher};
use crate::model::{Dimension, Family, Header, families, setting_value};
use crate::sys::terminal::StatusLine;
use crate::target::Build;

#[derive(Debug, Args)]
pub struct KeyArguments {
    /// A GGUF key that an architecture needs, as in mine.block_rank=u32:32
    #[arg(long = "key", value_name = "KEY=TYPE:VALUE", value_parser = parse_key, hide_short_help = true)]
    keys: Vec<(String, String)>,
    /// A real model, whose header has the keys that its architecture needs and pplfuzz doesn't know
    #[arg(long, value_name = "MODEL", hide_short_help = true)]
    keys_from: Vec<PathBuf>,
}

/// It also takes the names that `--override-kv` has for the types.
fn parse_key(text: &str) -> Result<(String, String), String> {
    let usage = "write it like mine.block_rank=u32:32, with the architecture's name first";
    let (key, setting) = text.split_once('=').filter(|(key, _)| key.contains('.')).ok_or(usage)?;
    let setting = match setting.split_once(':') {
        Some(("int", value)) => format!("u32:{value}"),
        Some(("float", value)) => format!("f32:{value}"),
        _ => setting.to_owned(),
    };
    let any_shape = Dimension::ALL.iter().map(|dimension| (*dimension, 64)).collect();
    setting_value(&setting, &any_shape, 1).map_err(|reason| format!("{key} {reason}"))?;
    Ok((key.to_owned(), setting))
}

impl KeyArguments {
    pub fn teacher(&self, build: &Arc<Build>, variables: &BTreeMap<String, String>) -> Result<Teacher> {
        let mut hints = Hints { given: self.keys.iter().cloned().collect(), ..Hints::default() };
        for path in &self.keys_from {
            hints.add_examples(&Header::read(path)?);
        }
        Ok(Teacher::new(build, variables, hints))
    }

    /// Fails for a key that no lesson would use.
    pub fn check(&self, teacher: &Teacher) -> Result<()> {
        let architectures = teacher.architectures();
        let is_used =
            |key: &str| key.starts_with("xielu.") || architectures.iter().any(|it| key.starts_with(&format!("{it}.")));
        if let Some((key, _)) = self.keys.iter().find(|(key, _)| !is_used(key)) {
            bad_input!("--key {key} is of no architecture that pplfuzz learns from the build {}", teacher.build.name);
        }
        Ok(())
    }

    /// The build itself, or the built-in llama.cpp where that can't teach.
    pub fn teacher_or_built_in(&self, build: &Arc<Build>, variables: &BTreeMap<String, String>) -> Result<Teacher> {
        match build.capabilities().teaches || !cfg!(feature = "builtin") {
            true => self.teacher(build, variables),
            false => self.teacher(&Build::open(Build::BUILTIN, &BTreeMap::new(), build.setup())?, &BTreeMap::new()),
        }
    }
}

pub fn cannot_teach(build: &Build) -> Option<String> {
    let why = if build.capabilities().routes {
        "is older than build 8646, or a fork of such a one"
    } else {
        "is run through the tool engine"
    };
    let lacks_names = build.capabilities().architectures.is_empty();
    match build.capabilities().teaches {
        true => lacks_names.then(|| format!("{} doesn't name its architectures; give one with --family", build.name)),
        false => Some(format!("{} {why}, so only the hand-written families are generated for it", build.name)),
    }
}

/// For a name that no hand-written family has.
pub fn learned(name: &str, teacher: &Teacher) -> Result<Family> {
    let (build, capabilities) = (&teacher.build.name, teacher.build.capabilities());
    if !capabilities.teaches || capabilities.lacks_architecture(name) || !crate::model::Blueprint::is_name(name) {
        let written = families().join(", ");
        bad_input!("there is no family {name:?}; choose from {written}, or see `pplfuzz model list --build {build}`");
    }
    let learned = teacher.pupil().learn(name)?;
    learned.map_err(|cause| Error::Input(format!("no model of {name} can be made for the build {build}: {cause}")))
}

/// Every architecture that the teacher has and no hand-written family covers, by name.
pub fn learn_all(teacher: &Teacher) -> Result<BTreeMap<String, Result<Family, LeftOut>>> {
    let (names, threads) = (teacher.architectures(), crate::sys::host::cores().min(8) as usize);
    let (sender, receiver) = crossbeam_channel::unbounded();
    std::thread::scope(|scope| {
        for first in 0..threads {
            let (sender, names) = (sender.clone(), names.iter().skip(first).step_by(threads));
            scope.spawn(move || {
                let mut pupil = teacher.pupil();
                names.into_iter().try_for_each(|name| sender.send(pupil.learn(name).map(|it| (name.clone(), it)))).ok();
            });
        }
        drop(sender);
        let mut status = StatusLine::start();
        let show = |(done, learned)| {
            status.show(format!("learning architectures: {done} of {}", names.len()));
            learned
        };
        let all = receiver.into_iter().enumerate().map(show).collect();
        status.clear();
        all
    })
}
