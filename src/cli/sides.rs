//! From `-m`, `-f`, `--a`, `--b` and the flags after `--` to builds, models, sides and texts.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;

use crate::case::{Case, Draw, Expect, Knob, Model, ParsedSide, Relation, Run, Side, Text, limits};
use crate::error::{Error, IoContext, Result, bad_input};
use crate::model::NOT_CAUSAL;
use crate::sys::host;
use crate::sys::terminal::note;
use crate::target::{Build, Setup};

#[derive(Clone, Debug, Default, Args)]
pub struct SideArguments {
    /// A GGUF model, for each side that doesn't name its own
    #[arg(short, long)]
    pub model: Option<PathBuf>,
    /// Side A: "[VAR=value ...] [BUILD] [llama.cpp flags]". Without a BUILD it is the built-in llama.cpp
    #[arg(long, value_name = "SIDE", allow_hyphen_values = true)]
    pub a: Option<String>,
    /// Side B. Without a BUILD it takes A's
    #[arg(long, value_name = "SIDE", allow_hyphen_values = true)]
    pub b: Option<String>,
    /// How alike --a and --b should be [default: identical]
    #[arg(long, value_enum, requires = "b")]
    pub expect: Option<Expect>,
    /// llama.cpp flags for both sides
    #[arg(last = true)]
    pub flags: Vec<String>,
}

/// The two sides, ready to run. Without `--b`, the second of each pair repeats the first.
pub struct Sides {
    pub builds: [Arc<Build>; 2],
    pub sides: [Side; 2],
    pub models: Option<[Model; 2]>,
    /// The `-c` of a pasted server or chat command.
    pub chunk_bound: Option<u32>,
    /// Whether they differ only in how they use devices, and there are none.
    pub run_alike: bool,
    /// What a clean result would leave untested, unknown to the user.
    pub warnings: Vec<String>,
}

/// Does what a shell would have done to a word outside quotes, unless there is a file that is really named so.
pub fn expand_home(word: &str) -> String {
    match (word.strip_prefix('~'), host::home()) {
        (Some(rest), Some(home)) if (rest.is_empty() || rest.starts_with('/')) && !Path::new(word).exists() => {
            format!("{}{rest}", home.display())
        }
        _ => word.to_owned(),
    }
}

/// Reads a text as `llama-perplexity -f` does.
pub fn read_text(path: &Path) -> Result<Text> {
    read_bytes(path).map(|bytes| Text::from_file_bytes(&bytes))
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path).cannot("read", path)?;
    file.take(limits::MAX_TEXT_BYTES as u64 + 1).read_to_end(&mut bytes).cannot("read", path)?;
    if bytes.len() > limits::MAX_TEXT_BYTES {
        bad_input!("{} is over the limit of {} MiB for a text", path.display(), limits::MAX_TEXT_BYTES >> 20);
    }
    let zeros = |start: usize| bytes.iter().skip(start).step_by(2).take(256).filter(|byte| **byte == 0).count();
    let half_zeros = bytes.len() >= 8 && zeros(0).abs_diff(zeros(1)) > bytes.len().min(512) / 3;
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || half_zeros {
        note!("{} looks like UTF-16; llama.cpp gets its bytes as they are, so save it as UTF-8", path.display());
    }
    Ok(bytes)
}

/// Completes a side from the environment that it would have inherited, and says once what was dropped.
pub fn complete(parsed: Vec<ParsedSide>) -> Result<Vec<Side>> {
    let mut dropped: Vec<&str> = parsed.iter().flat_map(|each| &each.dropped).map(String::as_str).collect();
    dropped.sort_unstable();
    dropped.dedup();
    if !dropped.is_empty() {
        note!("left out, since they can't touch logits: {}", dropped.join(" "));
    }
    let mut sides: Vec<Side> = parsed.into_iter().map(|each| each.side).collect();
    for side in &mut sides {
        side.build = side.build.as_deref().map(expand_home);
        side.model = side.model.as_deref().map(expand_home);
        side.variables.values_mut().for_each(|value| *value = expand_home(value));
        for &knob in Knob::ALL.iter().filter(|knob| knob.is_switch() && !knob.presents_devices()) {
            if let Some(value) =
                std::env::var(knob.spelling()).ok().filter(|v| !v.is_empty() && !side.knobs.is_set(knob))
            {
                side.knobs.set(knob, knob.canonical(&value).map_err(Error::Input)?);
            }
        }
    }
    Ok(sides)
}

/// Opens a side's build, and checks that it takes the side.
pub fn open_build(side: &Side, setup: &Arc<Setup>) -> Result<Arc<Build>> {
    let build = Build::open(side.build.as_deref().unwrap_or(Build::BUILTIN), &side.environment(), setup)?;
    check(&build, side)?;
    Ok(build)
}

fn needs_device(knob: &Knob) -> bool {
    knob.spec().draw == Draw::Placement && !Relation::Override.knobs().contains(knob)
}

/// llama.cpp takes `-ngl 99` without a word where it has nothing to offload to.
pub fn cpu_warning(build: &Build, side: &Side) -> Option<String> {
    let asks = |(knob, value): &(Knob, &str)| {
        needs_device(knob) && !["0", "none"].contains(value) && knob.spec().default != Some(value)
    };
    let (knob, _) = side.knobs.iter().find(asks).filter(|_| !build.capabilities().has_gpu())?;
    let (flag, name) = (knob.spelling(), &build.name);
    Some(format!("only the CPU is tested: {flag} is given, but the build {name} has no GPU or other device"))
}

fn check(build: &Build, side: &Side) -> Result<()> {
    build.objection(side).map_or(Ok(()), |objection| Err(Error::Input(objection)))?;
    let named = side.knobs.get(Knob::Devices).unwrap_or("none").split(',');
    let exists = |name: &&str| {
        *name == "none" || build.capabilities().gpus().any(|device| device.name.eq_ignore_ascii_case(name))
    };
    if let Some(unknown) = named.into_iter().find(|name| !exists(name)) {
        let names: Vec<&str> = build.capabilities().gpus().map(|device| device.name.as_str()).chain(["none"]).collect();
        bad_input!("the build {} has no device {unknown}; -dev takes {}", build.name, names.join(", "));
    }
    Ok(())
}

/// Checks a user's model, and makes its path absolute, so that a finding can be replayed from any folder.
pub fn open_model(path: &Path, setup: &Setup) -> Result<Model> {
    if setup.models.facts(&Model::File(path.to_owned()))?.is_non_causal {
        bad_input!("{} is an encoder or another model that is not causal: it {NOT_CAUSAL}", path.display());
    }
    Ok(Model::File(std::path::absolute(path).cannot("read", path)?))
}

impl SideArguments {
    /// The side, and the `-c` of a pasted command, which is only a bound.
    fn parse(&self, option: &str, line: Option<&str>) -> Result<(ParsedSide, Option<u32>)> {
        let named = |cause: String| Error::Input(format!("{option}: {cause}"));
        let mut parsed = Side::parse(line.unwrap_or_default()).map_err(named)?;
        let common =
            Side::from_words(self.flags.clone()).map_err(|cause| Error::Input(format!("after --: {cause}")))?;
        if let Some(word) = common.side.build {
            bad_input!("after --: expected a flag, not {word:?}");
        }
        let side = &mut parsed.side;
        let chunk_bound = side.knobs.own_count(Knob::Chunk).filter(|_| side.is_pasted());
        if chunk_bound.is_some() {
            side.knobs.unset(Knob::Chunk);
        }
        // What a side says for itself outranks what is said for both.
        let own = std::mem::replace(&mut side.knobs, common.side.knobs);
        side.knobs.overlay(&own);
        side.variables = common.side.variables.into_iter().chain(std::mem::take(&mut side.variables)).collect();
        side.model = side.model.take().or(common.side.model);
        side.unknown.extend(common.side.unknown);
        parsed.dropped.extend(common.dropped);
        Ok((parsed, chunk_bound))
    }

    pub fn open(&self, setup: &Arc<Setup>) -> Result<Sides> {
        let (a, bound_a) = self.parse("--a", self.a.as_deref())?;
        let (b, bound_b) = self.parse("--b", self.b.as_deref().or(self.a.as_deref()))?;
        let chunk_bound = bound_a.into_iter().chain(bound_b).min();
        let mut sides = complete(vec![a, b])?;
        let (mut b, mut a) = (sides.remove(1), sides.remove(0));
        a.build = a.build.or(Some(Build::BUILTIN.into()));
        b.build = b.build.or(a.build.clone());
        // Chunks must line up for their positions to be compared.
        for knob in [Knob::Chunk, Knob::Chunks] {
            match [&a, &b].map(|side| side.knobs.own_count(knob)) {
                [Some(x), Some(y)] if x != y => {
                    bad_input!("both sides need the same {}, not {x} and {y}", knob.spelling())
                }
                [Some(value), _] | [_, Some(value)] => {
                    [&mut a, &mut b].into_iter().for_each(|side| side.knobs.set(knob, value))
                }
                _ => {}
            }
        }
        let own = [a.model.take(), b.model.take()].map(|path| path.map(PathBuf::from).or(self.model.clone()));
        let models = match own {
            [None, None] => None,
            [Some(a), Some(b)] => Some([open_model(&a, setup)?, open_model(&b, setup)?]),
            [Some(path), None] | [None, Some(path)] => Some([open_model(&path, setup)?, open_model(&path, setup)?]),
        };
        if let Some([a, b]) = &models
            && setup.models.facts(a)?.vocabulary != setup.models.facts(b)?.vocabulary
        {
            bad_input!("{a} and {b} have vocabularies of different sizes, so their logits can't be compared");
        }
        let build_a = open_build(&a, setup)?;
        let build_b = if (&a.build, a.environment()) == (&b.build, b.environment()) {
            check(&build_a, &b).map(|()| build_a.clone())?
        } else {
            open_build(&b, setup)?
        };
        let has_gpu = build_a.capabilities().has_gpu() || build_b.capabilities().has_gpu();
        let differences = a.knobs.differences(&b.knobs);
        let run_alike =
            !has_gpu && build_a.is_same(&build_b) && !differences.is_empty() && differences.iter().all(needs_device);
        let mut warnings: Vec<String> =
            [(&build_a, &a), (&build_b, &b)].into_iter().filter_map(|(build, side)| cpu_warning(build, side)).collect();
        warnings.dedup();
        warnings.iter().for_each(|warning| note!("warning: {warning}"));
        Ok(Sides { builds: [build_a, build_b], sides: [a, b], models, chunk_bound, run_alike, warnings })
    }

    /// The one case that `compare` runs, with llama-perplexity's defaults for all that isn't named.
    pub fn case(&self, text: &Path, setup: &Arc<Setup>) -> Result<(Case, [Arc<Build>; 2])> {
        if self.b.is_none() {
            bad_input!("--b is missing: name the side to compare with");
        }
        let text = read_text(text)?;
        let Sides { builds, sides, models, chunk_bound, .. } = self.open(setup)?;
        let Some(models) = models else {
            bad_input!("-m is missing: name a model, or make one with `pplfuzz model new`")
        };
        let [a, b] = [0, 1].map(|which| {
            let mut side = with_default_threads(sides[which].clone());
            if let Some(bound) = chunk_bound.filter(|bound| *bound < side.knobs.batching().chunk) {
                side.knobs.set(Knob::Chunk, bound);
            }
            Run::new(models[which].clone(), side, text.clone())
        });
        Ok((Case { a, b, relation: Relation::Given, expect: self.expect.unwrap_or(Expect::Identical) }, builds))
    }
}

/// The default depends on the machine, so a case always spells it out.
pub fn with_default_threads(mut side: Side) -> Side {
    if !side.knobs.is_set(Knob::Threads) {
        side.knobs.set(Knob::Threads, host::default_threads());
    }
    side
}
