//! `pplfuzz model`

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::print;
use crate::error::{Exit, Result, bad_input};
use crate::model::{Dimension, ModelFacts, Recipe, Twin, WeightType, families};
use crate::store;
use crate::sys::files;
use crate::sys::terminal::say;

#[derive(Debug, Args)]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, Subcommand)]
enum Action {
    /// Name the families of generated models, each with its default shape
    List,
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
}

#[derive(Debug, Args)]
struct New {
    /// One that `model list` names
    family: String,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The type of the matrices, such as f16, q4_0 or q6_k [default: f32]
    #[arg(long = "type", value_name = "TYPE")]
    weights: Option<WeightType>,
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

pub fn run(Arguments { action, json }: Arguments) -> Result<Exit> {
    match action {
        Action::List => list(json)?,
        Action::New(arguments) => new(arguments, json)?,
        Action::Twin { model, output } => twin(&model, &output, json)?,
    }
    Ok(Exit::Clean)
}

fn list(json: bool) -> Result<()> {
    if json {
        print::json(&json!({ "families": families(), "types": WeightType::ALL }));
        return Ok(());
    }
    for family in families() {
        let shape = Recipe::new(family, WeightType::F32, 0)?.shape;
        let shape: Vec<String> = shape.iter().map(|(dimension, value)| format!("{dimension}={value}")).collect();
        say!("{family:14} {}", shape.join(" "));
    }
    Ok(())
}

fn new(arguments: New, json: bool) -> Result<()> {
    let New { family, output, weights, seed, .. } = arguments;
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut recipe = Recipe::new(&family, weights.unwrap_or(WeightType::F32), seed)?;
    if arguments.random {
        recipe = match weights {
            Some(weights) => Recipe::draw_with(&family, weights, &mut rng),
            None => Recipe::draw(&family, &mut rng),
        };
    }
    recipe = (0..arguments.mutate).fold(recipe, |recipe, _| recipe.mutate(&mut rng));
    recipe.seed = seed;
    recipe.shape.extend(arguments.set);
    recipe.pre_tokenizer = arguments.pre_tokenizer.unwrap_or(recipe.pre_tokenizer);
    recipe.large_activations |= arguments.large_activations;

    store::write_named(&output, &recipe.to_gguf()?)?;
    let facts = recipe.facts();
    if json {
        print::json(&json!({ "path": output.to_string_lossy(), "recipe": recipe, "facts": facts }));
    } else {
        say!("{}: {recipe} ({})", output.display(), size(&facts));
    }
    Ok(())
}

fn twin(model: &Path, output: &Path, json: bool) -> Result<()> {
    let original = ModelFacts::read(model)?;
    // A slip of the hand must not cost a download of many gigabytes.
    if files::are_same(output, model) {
        bad_input!("{} is the model itself; name another file", output.display());
    }
    let twin = Twin::of(model)?;
    store::write_named(output, &twin.to_gguf()?)?;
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
