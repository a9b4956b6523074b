//! `pplfuzz fuzz`

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::{Args, ValueEnum};
use rand::SeedableRng;

use super::Common;
use super::aim::AimArguments;
use super::families::{self, KeyArguments};
use super::progress::{KeepArguments, Progress};
use super::sides::{SideArguments, Sides};
use super::suspects::{self, Suspects};
use super::texts::Input;
use crate::case::{Knob, Relation, Side, limits};
use crate::error::{Exit, Result, bad_input};
use crate::generate::{Random, Space, Testbed};
use crate::learn::Teacher;
use crate::model::Family;
use crate::result::Finding;
use crate::search::{self, Catalog, Guidance, Search};
use crate::store::{self, Corpus, Stored};
use crate::sys::host;
use crate::sys::terminal::{self, note};
use crate::target::{Build, EngineChoice};
use crate::triage::TriageOptions;

pub const DEFAULT_TIME: Duration = Duration::from_secs(60);
const USUAL_MAX_TOKENS: u32 = 8192;
/// Enough for a buffer of more than 2^32 bytes.
const MOST_RUN_BYTES: u64 = 6 << 30;

#[derive(Debug, Args)]
pub struct Arguments {
    #[command(flatten)]
    sides: SideArguments,
    /// The build before the change. A fault that it has too is `known`, and only a `new` one gives exit code 1
    #[arg(long, value_name = "BUILD", conflicts_with = "second_side")]
    base: Option<String>,
    /// A finding, or a folder of them, whose bugs are `known`
    #[arg(long, value_name = "PATH")]
    known: Vec<PathBuf>,
    /// A text to draw on beside the built-in seeds, or chat requests as JSON or JSON lines
    #[arg(short, long = "file", value_name = "TEXT")]
    files: Vec<PathBuf>,
    /// Without --b, the relations to run; side A keeps its pins [default: all whose knobs aren't pinned]
    #[arg(long, value_name = "RELATION,...", value_delimiter = ',', conflicts_with = "second_side")]
    vary: Vec<Relation>,
    /// Without -m, the model families to generate, as `model list --build` names them [default: all]
    #[arg(long, value_name = "FAMILY,...", value_delimiter = ',', conflicts_with = "model")]
    family: Vec<String>,
    #[command(flatten)]
    keys: KeyArguments,
    #[command(flatten)]
    aim: AimArguments,
    /// Give some generated models activations that overflow FP16, which a backend that sums in FP16 turns into NaN
    #[arg(long, conflicts_with = "model")]
    large_activations: bool,
    /// How long to search, as in 90s or 8h [default: 60s, or no limit with --runs]
    #[arg(long, value_parser = super::progress::duration)]
    time: Option<Duration>,
    /// Stop after this many comparisons
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    runs: Option<u64>,
    /// Stop after this many new findings
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
    max_findings: u32,
    /// The most tokens that one run decodes. Without it, a few runs go as far as there is time for [default: 8192]
    #[arg(long, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(3..=i64::from(limits::MAX_CHUNK_TOKENS)))]
    max_tokens: Option<u32>,
    /// With --runs and one job, the same seed gives the same cases [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Comparisons to run at once [default: what the cores, memory and devices hold]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    jobs: Option<u32>,
    /// Run part K, from 1, of a campaign split N ways; no two parts share a case
    #[arg(long, value_name = "K/N", default_value = "1/1", value_parser = shard)]
    shard: (u64, u64),
    /// Start from this corpus, and add to it
    #[arg(long, value_name = "DIR")]
    corpus: Option<PathBuf>,
    /// Write one line of JSON for each comparison to this file
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Write the result to this file in Markdown, as for the page of a CI job
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Parts of the guidance to do without, to measure them
    #[arg(long, value_name = "PART,...", value_enum, value_delimiter = ',', hide_short_help = true)]
    without: Vec<Guidance>,
    #[command(flatten)]
    keep: KeepArguments,
    #[command(flatten)]
    common: Common,
}

fn shard(text: &str) -> Result<(u64, u64), String> {
    let numbers = text.split_once('/').and_then(|(k, n)| Some((k.parse::<u64>().ok()?, n.parse::<u64>().ok()?)));
    let valid = numbers.filter(|(k, n)| (1..=*n).contains(k) && *n <= 100_000);
    valid.map(|(k, n)| (k - 1, n)).ok_or_else(|| "write K/N, with K from 1 to N and N up to 100000".into())
}

pub fn run(mut arguments: Arguments) -> Result<Exit> {
    let start = Instant::now();
    let setup = arguments.common.setup()?;
    let inputs = arguments.files.iter().map(|path| Input::read(path)).collect::<Result<Vec<_>>>()?;
    let max_tokens = arguments.max_tokens.unwrap_or(USUAL_MAX_TOKENS);
    arguments.sides.names_families = !arguments.family.is_empty();
    let mut opened = arguments.sides.open(&setup)?;
    let mut texts = inputs.into_iter().map(|it| it.texts(&mut opened)).collect::<Result<Vec<_>>>()?.concat();
    let is_alone = arguments.sides.b.is_none();
    if !is_alone || !opened.builds[0].capabilities().routes {
        opened.leave_routes_out();
    }
    let suspects = (is_alone && opened.command.side.is_pasted()).then(|| Suspects::take_from(&mut opened));
    let Sides { builds, sides, models, command, chunk_bound, run_alike, mut warnings } = opened;
    if run_alike {
        bad_input!("with no GPU the sides would run alike; --verbose shows which backends load");
    }
    let expect = arguments.sides.b.as_ref().map(|_| arguments.sides.expectation(&builds));
    let [chunk, chunks] = [Knob::Chunk, Knob::Chunks].map(|knob| sides[0].knobs.own_count(knob));
    let least_tokens = u64::from(chunk.unwrap_or(3)) * u64::from(chunks.unwrap_or(1));
    if least_tokens > max_tokens.into() {
        bad_input!("-c and --chunks ask for {least_tokens} tokens, over --max-tokens {max_tokens}; raise that");
    }
    let mut space =
        Space::new(sides.clone(), expect, &Testbed::of(&builds, host::default_threads()), max_tokens, chunk_bound);
    space.far_tokens = arguments.max_tokens.unwrap_or(limits::MAX_CHUNK_TOKENS);
    if let Some(suspects) = &suspects {
        space.release(|knob| suspects.has(knob, &sides[0]));
        space.batch_bound = command.side.knobs.own_count(Knob::Batch).unwrap_or(u32::MAX);
    }
    space.favoured.extend(command.routes.values().copied().flatten());
    for relation in &arguments.vary {
        if space.obstacle(*relation).is_some() {
            space.release(|knob| relation.knobs().contains(&knob));
        }
    }
    if let Some((relation, obstacle)) =
        arguments.vary.iter().find_map(|relation| Some((relation, space.obstacle(*relation)?)))
    {
        bad_input!("can't vary {relation}: {obstacle}");
    }
    space.relations.retain(|relation| arguments.vary.is_empty() || arguments.vary.contains(relation));
    let base = arguments
        .base
        .as_deref()
        .map(|name| Build::open_through(builds[0].runner(), name, &sides[0].environment(), &setup))
        .transpose()?;
    // A build that is met for the first time can take many seconds to open, on an emulator or if it hangs.
    let ready = Instant::now();
    let is_served = setup.engine == EngineChoice::Server || space.relations == [Relation::Server];
    if let Some(lacking) = builds.iter().chain(&base).find(|build| is_served && !build.has_server()) {
        bad_input!("the build {} has no llama-server; build it, or name a build that has one with --a", lacking.name);
    }
    if is_served && !space.relations.iter().any(|relation| matches!(relation, Relation::Given | Relation::Server)) {
        let obstacle = space.obstacle(Relation::Server).unwrap_or("--vary leaves it out".into());
        bad_input!("--engine server runs only the relation server, but {obstacle}");
    }
    if let Some(base) = &base {
        space.add_base(base);
        let doubt = base_warning(&builds[0], base, &sides[0]);
        warnings.extend(doubt.inspect(|warning| note!("warning: {warning}")));
    }
    if is_served {
        space.serve_all();
    }
    if expect.is_some()
        && builds[0].is_same(&builds[1])
        && sides[0] == sides[1]
        && models.as_ref().is_none_or(|[a, b]| a == b)
    {
        note!("the sides are equal, so this checks only that a run repeats");
    }

    let variables = &sides[0].variables;
    let families = match &models {
        Some(_) => Vec::new(),
        None => named_families(&arguments.family, &arguments.keys, &builds[0], base.as_ref(), &sides[0])?,
    };
    let seed = arguments.seed.unwrap_or_else(|| rand::random::<u32>().into());
    let known = known_findings(&arguments.known)?;
    arguments.summary.as_deref().map(store::prepare_for).transpose()?;
    let any_relation = expect.is_none() && arguments.vary.is_empty() && !is_served;
    let options = TriageOptions {
        base,
        known,
        any_relation,
        ..arguments.keep.open(seed, arguments.max_findings as usize, sides.clone())?
    };
    let corpus = arguments.corpus.as_deref().map(Corpus::open).transpose()?;
    let pasted = suspects.as_ref().filter(|_| arguments.vary.is_empty() && !is_served).map(|it| it.as_written(&texts));
    texts.extend(corpus.as_ref().map(Corpus::texts).transpose()?.unwrap_or_default());
    let facts = models.as_ref().map(|[a, _]| setup.models.facts(a)).transpose()?;
    let jobs = arguments.jobs.unwrap_or_else(|| search::default_jobs(&builds, &sides, facts.as_ref(), max_tokens));
    // Mutating kept cases finds bugs no sooner than fresh draws do, so it is left to those who bring a corpus to build on.
    let is_used = |part: &Guidance| !arguments.without.contains(part) && (*part != Guidance::Pool || corpus.is_some());
    let on_devices = builds.iter().filter_map(|build| build.capabilities().free_device_bytes());
    let memory = on_devices.fold(builds[0].available_memory().min(builds[1].available_memory()), u64::min);
    space.testbed.jobs = jobs;
    let mut search = Search {
        families,
        catalog: None,
        jobs,
        // Each job has two workers, and needs room for their models too.
        run_bytes: (memory / (3 * u64::from(jobs))).min(MOST_RUN_BYTES),
        time: arguments.time.or(arguments.runs.is_none().then_some(DEFAULT_TIME)),
        runs: arguments.runs,
        are_models_named: models.is_some() || !arguments.family.is_empty(),
        large_activations: arguments.large_activations,
        shard: arguments.shard,
        guidance: Guidance::value_variants().iter().copied().filter(is_used).collect(),
        space,
        models,
        texts,
        pasted,
        corpus,
        aim: Default::default(),
        reach: None,
    };
    let learns = !search.are_models_named;
    let teacher = learns.then(|| arguments.keys.teacher(&builds[0], variables)).transpose()?;
    teacher.iter().try_for_each(|teacher| arguments.keys.check(teacher))?;
    let teacher = teacher.filter(|teacher| !teacher.architectures().is_empty());
    if let (true, Some(teacher)) = (arguments.aim.apply(&mut search, &builds, teacher.as_ref(), ready)?, teacher) {
        let base = options.base.as_ref().map(|base| arguments.keys.teacher(base, variables)).transpose()?;
        search.catalog = Some(Catalog::new(teacher, base, &search.families, &mut Random::seed_from_u64(seed)));
    } else if let Some(base) = options.base.as_ref().filter(|_| !arguments.family.is_empty()) {
        let [teacher, base] = [&builds[0], base].map(|build| arguments.keys.teacher(build, variables));
        search.catalog = Some(Catalog::for_sweep(teacher?, base?, &search.families));
    }

    let mut progress = Progress::new(&options, &builds, start, arguments.common.json).of_search(
        &search,
        ready,
        arguments.log.as_deref(),
    )?;
    (progress.warnings, progress.summary) = (warnings, arguments.summary);
    progress.remarks.extend(suspects::chosen_routes(&command, &search.space));
    progress.command = suspects.map(Suspects::command);
    progress.remarks.extend(families::cannot_teach(&builds[0]).filter(|_| learns));
    terminal::log(&format!("seed {seed}, {} job{}\n", search.jobs, if search.jobs == 1 { "" } else { "s" }));
    if search.space.testbed.compiles_shaders {
        progress.watch_shaders(&setup.cache);
    }
    let ending = search::fuzz(builds, &search, &options, ready, &mut |event| progress.observe(event));
    progress.finish(ending)
}

/// Without names, the hand-written ones. A change may have broken a family so badly that only the base can teach it.
fn named_families(
    names: &[String],
    keys: &KeyArguments,
    build: &Arc<Build>,
    base: Option<&Arc<Build>>,
    side: &Side,
) -> Result<Vec<Family>> {
    let teacher = || -> Result<Teacher> {
        let teacher = keys.teacher_or_built_in(build, &side.variables)?;
        keys.check(&teacher).map(|()| teacher)
    };
    let is_named = |family: &Family| names.is_empty() || names.iter().any(|name| name == family.name());
    let mut all = Vec::from_iter(Family::all_written().filter(is_named));
    for name in names {
        if all.iter().all(|family| family.name() != name) {
            let of_base = |error| {
                let learned = base.map(|base| families::learned(name, &keys.teacher(base, &side.variables)?));
                learned.and_then(Result::ok).ok_or(error)
            };
            all.push(families::learned(name, &teacher()?).or_else(of_base)?);
        }
    }
    Ok(all)
}

fn base_warning(build: &Build, base: &Build, side: &Side) -> Option<String> {
    let objection =
        base.objection(side).map(|objection| format!("the base can't run side A, so every fault is new: {objection}"));
    let is_same = build.is_same(base).then(|| "the base is side A's own build, so no fault can be new".into());
    is_same.or(objection)
}

/// Pool cases among them are passed over, since they show no fault.
fn known_findings(roots: &[PathBuf]) -> Result<Vec<(PathBuf, Finding)>> {
    let mut known = Vec::new();
    for root in roots {
        let before = known.len();
        for path in store::stored_under(root)? {
            let mut stored = Stored::open(&path)?;
            known.extend(stored.is_finding().then(|| stored.outline()).transpose()?.map(|outline| (path, outline)));
        }
        if known.len() == before {
            note!("--known {} holds no finding", root.display());
        }
    }
    Ok(known)
}
