//! `pplfuzz model`

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{Args, Subcommand};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::families::{self, KeyArguments};
use super::print;
use crate::error::{Exit, IoContext, Result, bad_input};
use crate::model::{ByteOrder, Dimension, Family, ModelError, ModelFacts, Twin, WeightType};
use crate::store;
use crate::sys::files;
use crate::sys::host;
use crate::sys::terminal::{note, say};
use crate::target::{Build, EngineChoice, Setup};

#[derive(Debug, Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    json: bool,
    /// That of the file to write [default: this machine's]
    #[arg(long, global = true, value_enum, value_name = "ORDER")]
    byte_order: Option<ByteOrder>,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Name the families of generated models, each with its default shape
    List {
        /// Also those that this build teaches; `builtin` is the built-in llama.cpp
        #[arg(long, value_name = "BUILD")]
        build: Option<String>,
        #[command(flatten)]
        keys: KeyArguments,
    },
    /// Generate a small model with random weights
    New(New),
    /// Make a small stand-in for a model, from its header alone
    Twin {
        /// A GGUF file, or the first part of a split one
        model: PathBuf,
        /// The file to write
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
    /// Copy a GGUF file into the byte order of --byte-order, with the same values
    Convert {
        /// A GGUF file, or any one part of a split one
        model: PathBuf,
        /// The file to write
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
}

#[derive(Debug, Args)]
struct New {
    /// One that `model list` names
    family: String,
    /// The build that teaches a family that isn't hand-written
    #[arg(long, value_name = "BUILD", default_value = Build::BUILTIN)]
    build: String,
    #[command(flatten)]
    keys: KeyArguments,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The type of the matrices, such as f16, q4_0 or q6_k [default: f32]
    #[arg(long = "type", value_name = "TYPE")]
    weights: Option<WeightType>,
    /// A finer type for the values, the down projections and the output, as Q4_K_M has q6_k
    #[arg(long, value_name = "TYPE")]
    mix: Option<WeightType>,
    /// Options of the family, such as fused_qkv or norm_outliers; `model list --json` names them
    #[arg(long = "with", value_name = "OPTION,...", value_delimiter = ',')]
    options: Vec<String>,
    /// The seed of the weights, and of --random and --mutate
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Start from a shape, type and pre-tokenizer such as the search would draw
    #[arg(long)]
    random: bool,
    /// Then take this many of the search's steps
    #[arg(long, value_name = "N", default_value_t = 0, conflicts_with = "weights")]
    mutate: u8,
    /// Change one dimension of the shape
    #[arg(long, value_name = "DIMENSION=N", value_parser = parse_dimension)]
    set: Vec<(Dimension, u32)>,
    /// llama.cpp's name for it, or `sentencepiece` [default: gpt-2]
    #[arg(long, value_name = "NAME")]
    pre_tokenizer: Option<String>,
    /// Scale the residual stream past what FP16 can hold
    #[arg(long)]
    large_activations: bool,
}

pub fn parse_dimension(setting: &str) -> Result<(Dimension, u32), String> {
    let (name, value) = setting.split_once('=').ok_or("write it like layers=3")?;
    let dimension = name.replace('-', "_").parse::<Dimension>().map_err(|error| error.to_string())?;
    Ok((dimension, value.parse().map_err(|_| format!("{dimension} needs a whole number"))?))
}

pub fn run(Arguments { action, json, byte_order }: Arguments) -> Result<Exit> {
    let order = byte_order.unwrap_or(ByteOrder::NATIVE);
    match action {
        Action::List { build, keys } => list(build.as_deref(), &keys, json)?,
        Action::New(arguments) => new(arguments, order, json)?,
        Action::Twin { model, output } => twin(&model, &output, order, json)?,
        Action::Convert { model, output } => convert(&model, &output, order, json)?,
    }
    Ok(Exit::Clean)
}

fn open(build: &str) -> Result<Arc<Build>> {
    Build::open(&host::expand_home(build), &BTreeMap::new(), &Setup::new(EngineChoice::Auto, false)?)
}

fn list(build: Option<&str>, keys: &KeyArguments, json: bool) -> Result<()> {
    let (mut all, mut types, mut left_out) =
        (Vec::from_iter(Family::all_written()), WeightType::ALL.to_vec(), BTreeMap::new());
    if let Some(build) = build.map(open).transpose()? {
        all.retain(|family| !build.capabilities().lacks_architecture(family.architecture()));
        types.retain(|weights| build.capabilities().types.contains(weights));
        families::cannot_teach(&build).inspect(|why| note!("{why}"));
        let teacher = keys.teacher(&build, &BTreeMap::new())?;
        keys.check(&teacher)?;
        for (name, learned) in families::learn_all(&teacher)? {
            match learned {
                Ok(family) => all.push(family),
                Err(cause) => drop(left_out.insert(name, cause.to_string())),
            }
        }
    }
    if json {
        let options = BTreeMap::from_iter(all.iter().map(|family| (family.name(), family.options())));
        let names = Vec::from_iter(all.iter().map(Family::name));
        print::json(&json!({ "families": names, "types": types, "options": options, "left_out": left_out }));
        return Ok(());
    }
    for family in all {
        let shape = family.recipe(WeightType::F32, 0).shape;
        let shape: Vec<String> = shape.iter().map(|(dimension, value)| format!("{dimension}={value}")).collect();
        say!("{:14} {}", family.name(), shape.join(" "));
    }
    left_out.iter().for_each(|(name, cause)| note!("{name} is left out: {cause}"));
    if build.is_none() {
        note!("these are hand-written; with --build, every architecture of a build is listed");
    }
    Ok(())
}

fn new(arguments: New, order: ByteOrder, json: bool) -> Result<()> {
    let New { family, output, weights, seed, .. } = arguments;
    let family = match Family::written(&family) {
        Ok(written) => written,
        Err(unknown) if arguments.build == Build::BUILTIN && !cfg!(feature = "builtin") => return Err(unknown.into()),
        Err(_) => {
            let teacher = arguments.keys.teacher_or_built_in(&open(&arguments.build)?, &BTreeMap::new())?;
            arguments.keys.check(&teacher).and_then(|()| families::learned(&family, &teacher))?
        }
    };
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut recipe = match (arguments.random, weights) {
        (true, Some(weights)) => family.draw_with(weights, &mut rng),
        (true, None) => family.draw(&mut rng),
        (false, _) => family.recipe(weights.unwrap_or(WeightType::F32), seed),
    };
    recipe = (0..arguments.mutate).fold(recipe, |recipe, _| recipe.mutate(&mut rng));
    (recipe.seed, recipe.mix) = (seed, arguments.mix.or(recipe.mix));
    recipe.options.extend(arguments.options.iter().map(|option| option.replace('-', "_")));
    recipe.shape.extend(arguments.set);
    recipe.pre_tokenizer = arguments.pre_tokenizer.unwrap_or(recipe.pre_tokenizer);
    recipe.large_activations |= arguments.large_activations;

    store::write_named(&output, &order.of_gguf(recipe.to_gguf()?).map_err(ModelError::ByteOrder)?)?;
    let facts = recipe.facts();
    if json {
        print::json(&json!({ "path": output.to_string_lossy(), "recipe": recipe, "facts": facts }));
    } else {
        say!("{}: {recipe} ({})", output.display(), size(&facts));
    }
    Ok(())
}

/// A slip of the hand must not cost a download of many gigabytes.
fn require_other(output: &Path, model: &Path) -> Result<()> {
    if files::are_same(output, model) {
        bad_input!("{} is the model itself; name another file", output.display());
    }
    Ok(())
}

fn convert(model: &Path, output: &Path, order: ByteOrder, json: bool) -> Result<()> {
    let original = ByteOrder::of_file(model)?;
    require_other(output, model)?;
    let source = BufReader::new(File::open(model).cannot("read", model)?);
    store::write_with(output, |file| order.convert(source, file))?;
    if json {
        print::json(&json!({ "path": output.to_string_lossy(), "from": original, "to": order }));
    } else {
        say!("{}: {}-endian", output.display(), if order == ByteOrder::Big { "big" } else { "little" });
    }
    Ok(())
}

fn twin(model: &Path, output: &Path, order: ByteOrder, json: bool) -> Result<()> {
    let original = ModelFacts::read(model)?;
    require_other(output, model)?;
    let twin = Twin::of(model)?;
    store::write_named(output, &order.of_gguf(twin.to_gguf()?).map_err(ModelError::ByteOrder)?)?;
    let facts = twin.facts();
    if json {
        print::json(&json!({ "path": output.to_string_lossy(), "original": original, "facts": facts }));
    } else {
        let experts = if facts.experts > 0 {
            format!(", {} of {} experts", facts.experts, original.experts)
        } else {
            String::new()
        };
        let ModelFacts { architecture, weights, layers, .. } = &facts;
        say!(
            "{}: {architecture} {weights}, {layers} of {} layers{experts} ({})",
            output.display(),
            original.layers,
            size(&facts)
        );
    }
    Ok(())
}

fn size(facts: &ModelFacts) -> String {
    indicatif::DecimalBytes(facts.bytes).to_string()
}
