//! From `-m`, `--a`, `--b` and the flags after `--` to builds, models and sides.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::builder::ArgPredicate;
use clap::{ArgGroup, Args};

use super::downloads;
use super::texts::Input;
use crate::case::{Case, Download, Draw, Expect, Invocation, Knob, Model, ParsedSide, Relation, Run, Side, shell};
use crate::error::{Error, IoContext, Result, bad_input};
use crate::model::NOT_CAUSAL;
use crate::sys::host::{self, Hardware, expand_home};
use crate::sys::terminal::note;
use crate::target::{Build, EngineChoice, Runner, Setup, help_of};

#[derive(Clone, Debug, Default, Args)]
#[command(group = ArgGroup::new("second_side").args(["b", "runner_b"]).multiple(true))]
pub struct SideArguments {
    /// A GGUF model, for each side that doesn't name its own
    #[arg(short, long)]
    pub model: Option<PathBuf>,
    /// Side A: "[VAR=value ...] [BUILD] [llama.cpp flags]". Without a BUILD it is the built-in llama.cpp
    #[arg(long, value_name = "SIDE", allow_hyphen_values = true)]
    pub a: Option<String>,
    /// Side B. Without a BUILD it takes A's
    #[arg(long, value_name = "SIDE", allow_hyphen_values = true)]
    #[arg(default_value_if("runner_b", ArgPredicate::IsPresent, ""))]
    pub b: Option<String>,
    /// How alike --a and --b should be; on two kinds of machine, close unless it is given [default: identical]
    #[arg(long, value_enum, requires = "second_side")]
    pub expect: Option<Expect>,
    #[command(flatten)]
    pub runners: Runners,
    /// llama.cpp flags for both sides
    #[arg(last = true)]
    pub flags: Vec<String>,
    #[arg(skip)]
    pub names_families: bool,
}

#[derive(Clone, Debug, Default, Args)]
pub struct Runners {
    /// Reach side A's build through a command such as "ssh board", which is put before a pplfuzz for that machine
    #[arg(long, value_name = "COMMAND")]
    pub runner_a: Option<Runner>,
    /// The same for side B. A side B that takes A's build takes its runner too
    #[arg(long, value_name = "COMMAND")]
    pub runner_b: Option<Runner>,
}

impl Runners {
    pub fn of_sides(&self, share_a_build: bool) -> [Option<&Runner>; 2] {
        [self.runner_a.as_ref(), self.runner_b.as_ref().or(self.runner_a.as_ref().filter(|_| share_a_build))]
    }
}

/// The two sides, ready to run. Without `--b`, the second of each pair repeats the first.
pub struct Sides {
    pub builds: [Arc<Build>; 2],
    pub sides: [Side; 2],
    pub models: Option<[Model; 2]>,
    /// Side A as its own line has it, and what that says besides.
    pub command: ParsedSide,
    /// The `-c` of a pasted server or chat command.
    pub chunk_bound: Option<u32>,
    /// Whether they differ only in how they use devices, and there are none.
    pub run_alike: bool,
    /// What a clean result would leave untested, unknown to the user.
    pub warnings: Vec<String>,
}

fn listed<'a>(flags: impl Iterator<Item = &'a String>) -> Option<String> {
    let flags = Vec::from_iter(BTreeSet::from_iter(flags.map(String::as_str)));
    (!flags.is_empty()).then(|| flags.join(" "))
}

/// Completes a side from the environment that it would have inherited, and says once what was dropped.
pub fn complete(parsed: &[ParsedSide]) -> Result<Vec<Side>> {
    if let Some(dropped) = listed(parsed.iter().flat_map(|each| &each.dropped)) {
        note!("left out, since they can't touch logits: {dropped}");
    }
    let mut sides: Vec<Side> = parsed.iter().map(|each| each.side.clone()).collect();
    for side in &mut sides {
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
pub fn open_build(side: &Side, runner: Option<&Runner>, setup: &Arc<Setup>) -> Result<Arc<Build>> {
    let build =
        Build::open_through(runner, side.build.as_deref().unwrap_or(Build::BUILTIN), &side.environment(), setup)?;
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

/// The warning for flags that can touch logits and that a command leaves out.
pub fn not_tested<'a>(flags: impl Iterator<Item = &'a String>) -> Option<String> {
    listed(flags).map(|flags| format!("left out, and so not tested: {flags}"))
}

/// The file that a side's `-m` or `-hf` names, or why it isn't here.
pub fn own_model(parsed: &ParsedSide) -> Option<Result<PathBuf, String>> {
    let named = parsed.side.model.as_deref().map(|path| PathBuf::from(expand_home(path)));
    let is_downloaded = parsed.download != Download::default();
    match named {
        Some(path) if path.exists() || !(is_downloaded || parsed.side.is_pasted()) => Some(Ok(path)),
        _ if is_downloaded => Some(downloads::find(&parsed.download, &parsed.side.variables)),
        missing => missing.map(|path| Err(format!("there is no model {}", path.display()))),
    }
}

impl Sides {
    pub fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            note!("warning: {warning}");
            self.warnings.push(warning);
        }
    }

    /// For a command that draws no routes.
    pub fn leave_routes_out(&mut self) {
        let warning = not_tested(self.command.routes.iter().filter(|(_, it)| !it.is_empty()).map(|(flag, _)| flag));
        warning.into_iter().for_each(|warning| self.warn(warning));
    }
}

impl SideArguments {
    /// The side as its own line has it, and with the flags for both sides.
    fn parse(
        &self,
        option: &str,
        line: Option<&str>,
        runner: Option<&Runner>,
        setup: &Setup,
    ) -> Result<[ParsedSide; 2]> {
        let named = |cause: String| Error::Input(format!("{option}: {cause}"));
        let invocation = shell::split(line.unwrap_or_default()).and_then(Invocation::read).map_err(named)?;
        let help = invocation
            .pasted_program()
            .map(|program| match runner {
                Some(runner) => runner.help_of(program, setup),
                None => help_of(&expand_home(program), setup),
            })
            .transpose()?;
        let help = help.unwrap_or_default();
        let own = ParsedSide::new(invocation, &help).map_err(named)?;
        // The other words may hold a key.
        if let [first, rest @ ..] = &own.other_commands[..] {
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more words", rest.len()) };
            note!("left out, since it is not llama.cpp's command: {first}{more}");
        }
        if let (Some(flag), Some(program), false) = (own.side.unknown.first(), &own.side.build, help.is_empty())
            && setup.engine != EngineChoice::Tool
        {
            bad_input!(
                "{option}: unknown flag {flag}: `{program} --help` doesn't list it. Leave it out, or name the build that has it"
            );
        }
        let common =
            Side::from_words(self.flags.clone()).map_err(|cause| Error::Input(format!("after --: {cause}")))?;
        if let Some(word) = common.side.build {
            bad_input!("after --: expected a flag, not {word:?}");
        }
        let mut parsed = own.clone();
        let side = &mut parsed.side;
        if side.is_pasted() {
            side.knobs.unset(Knob::Chunk);
        }
        // What a side says for itself outranks what is said for both.
        let own_knobs = std::mem::replace(&mut side.knobs, common.side.knobs);
        side.knobs.overlay(&own_knobs);
        side.variables = common.side.variables.into_iter().chain(std::mem::take(&mut side.variables)).collect();
        side.unknown.extend(common.side.unknown);
        if side.model.is_none() && parsed.download == Download::default() {
            (side.model, parsed.download) = (common.side.model, common.download);
        }
        parsed.dropped.extend(common.dropped);
        parsed.untested.extend(common.untested);
        parsed.routes.extend(common.routes);
        if parsed.chat == Default::default() {
            parsed.chat = common.chat;
        }
        Ok([own, parsed])
    }

    /// A command from a report names a model that may not be here, and `-m` or `--family` then stands in.
    fn model_of(&self, parsed: &ParsedSide, warnings: &mut Vec<String>) -> Result<Option<PathBuf>> {
        match own_model(parsed) {
            Some(Ok(path)) => Ok(Some(path)),
            // Two sides that were meant to differ in their models would be alike.
            Some(Err(cause)) if self.b.is_some() => bad_input!("{cause}"),
            Some(Err(cause)) if self.model.is_none() && !self.names_families => bad_input!(
                "{cause}. Give pplfuzz your copy with -m, or let `fuzz` generate a small model of its architecture \
                 with --family NAME (`pplfuzz model list` has the names)"
            ),
            Some(Err(cause)) => {
                let stand_in = self.model.as_ref().map_or("generated models".into(), |it| it.display().to_string());
                warnings.push(format!("{cause}; going on with {stand_in}"));
                Ok(self.model.clone())
            }
            None => Ok(self.model.clone()),
        }
    }

    pub fn open(&self, setup: &Arc<Setup>) -> Result<Sides> {
        let [own_a, parsed_a] = self.parse("--a", self.a.as_deref(), self.runners.runner_a.as_ref(), setup)?;
        let [own_b, parsed_b] = match &self.b {
            Some(line) => self.parse("--b", Some(line), self.runners.runner_b.as_ref(), setup)?,
            None => [own_a.clone(), parsed_a.clone()],
        };
        let pasted = [&own_a.side, &own_b.side].into_iter().filter(|side| side.is_pasted());
        let chunk_bound = pasted.filter_map(|side| side.knobs.own_count(Knob::Chunk)).min();
        let parsed = [parsed_a, parsed_b];
        let mut sides = complete(&parsed)?;
        let (mut b, mut a) = (sides.remove(1), sides.remove(0));
        let runners = self.runners.of_sides(self.b.is_none() || (a.build.is_some() && b.build.is_none()));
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
        (a.model, b.model) = (None, None);
        let mut warnings = Vec::new();
        let models = match [self.model_of(&parsed[0], &mut warnings)?, self.model_of(&parsed[1], &mut warnings)?] {
            [None, None] => None,
            [Some(a), Some(b)] => Some([open_model(&a, setup)?, open_model(&b, setup)?]),
            [Some(path), None] | [None, Some(path)] => Some([open_model(&path, setup)?, open_model(&path, setup)?]),
        };
        if let Some([a, b]) = &models
            && setup.models.facts(a)?.vocabulary != setup.models.facts(b)?.vocabulary
        {
            bad_input!("{a} and {b} have vocabularies of different sizes, so their logits can't be compared");
        }
        let build_a = open_build(&a, runners[0], setup)?;
        let build_b = if (&a.build, a.environment(), runners[0]) == (&b.build, b.environment(), runners[1]) {
            check(&build_a, &b).map(|()| build_a.clone())?
        } else {
            open_build(&b, runners[1], setup)?
        };
        (a.build, b.build) = (Some(build_a.name.clone()), Some(build_b.name.clone()));
        let has_gpu = build_a.capabilities().has_gpu() || build_b.capabilities().has_gpu();
        let differences = a.knobs.differences(&b.knobs);
        let run_alike =
            !has_gpu && build_a.is_same(&build_b) && !differences.is_empty() && differences.iter().all(needs_device);
        for ((build, side), parsed) in [(&build_a, &mut a), (&build_b, &mut b)].into_iter().zip(&parsed) {
            let is_passed_on =
                |words: &&Vec<String>| build.capabilities().other_flags.iter().any(|flags| flags.contains(&words[0]));
            let (passed_on, untested): (Vec<_>, Vec<_>) = parsed.untested.iter().partition(is_passed_on);
            side.unknown.extend(passed_on.into_iter().flatten().cloned());
            warnings.extend(cpu_warning(build, side));
            warnings.extend(not_tested(untested.into_iter().map(|words| &words[0])));
        }
        let [mut parsed_a, parsed_b] = parsed;
        parsed_a.routes.extend(parsed_b.routes.into_iter().filter(|(_, relations)| !relations.is_empty()));
        let command = ParsedSide { side: own_a.side, ..parsed_a };
        let (builds, sides) = ([build_a, build_b], [a, b]);
        let mut sides = Sides { builds, sides, models, command, chunk_bound, run_alike, warnings: Vec::new() };
        warnings.into_iter().for_each(|warning| sides.warn(warning));
        Ok(sides)
    }

    /// Two kinds of processor round differently.
    pub fn expectation(&self, builds: &[Arc<Build>; 2]) -> Expect {
        let kind = |build: &Build| Hardware { cores: 0, ..build.hardware() };
        let are_alike = || builds[0].runner() == builds[1].runner() || kind(&builds[0]) == kind(&builds[1]);
        self.expect.unwrap_or_else(|| if are_alike() { Expect::Identical } else { Expect::Close })
    }

    /// The one case that `compare` runs, with llama-perplexity's defaults for all that isn't named.
    pub fn case(&self, text: &Path, setup: &Arc<Setup>) -> Result<(Case, [Arc<Build>; 2])> {
        if setup.engine == EngineChoice::Server {
            bad_input!("--engine server needs a history of requests, which only `fuzz` draws");
        }
        if self.b.is_none() {
            bad_input!("--b is missing: name the side to compare with");
        }
        let (input, mut opened) = (Input::read(text)?, self.open(setup)?);
        opened.leave_routes_out();
        let text = input.last_text(&mut opened)?;
        let Sides { builds, sides, models, chunk_bound, .. } = opened;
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
        Ok((Case { a, b, relation: Relation::Given, expect: self.expectation(&builds) }, builds))
    }
}

/// The default depends on the machine, so a case always spells it out.
pub fn with_default_threads(mut side: Side) -> Side {
    if !side.knobs.is_set(Knob::Threads) {
        side.knobs.set(Knob::Threads, host::default_threads());
    }
    side
}
