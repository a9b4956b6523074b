//! `pplfuzz perplexity`

use std::path::Path;

use clap::{Args, ValueEnum};

use super::{Common, print, sides};
use crate::case::{Run, Side, Text};
use crate::compare::{Harness, Which};
use crate::error::{Error, Exit, Result, bad_input};
use crate::result::{FailureKind, Stage};
use crate::sys::terminal::{self, note, say};
use crate::target::EngineChoice;

#[derive(Debug, Args)]
#[command(override_usage = "pplfuzz perplexity [VAR=value]... [BUILD] -m MODEL -f TEXT [llama.cpp flags] [OPTIONS]")]
pub struct Arguments {
    #[command(flatten)]
    common: Common,
    /// A side, with -m and -f among its flags
    #[arg(value_name = "SIDE", allow_hyphen_values = true, trailing_var_arg = true)]
    words: Vec<String>,
}

pub fn run(Arguments { mut common, words }: Arguments) -> Result<Exit> {
    // Our own options may stand anywhere among llama.cpp's, where clap can't tell them apart.
    let (mut text, mut rest) = (None, Vec::new());
    let mut words = words.into_iter();
    while let Some(word) = words.next() {
        let mut value = || words.next().ok_or_else(|| Error::Input(format!("{word} needs a value")));
        match word.as_str() {
            "--" => {}
            "--json" => common.json = true,
            "-v" | "--verbose" => common.verbose = true,
            "--engine" => common.engine = EngineChoice::from_str(&value()?, false).map_err(Error::Input)?,
            "-f" | "--file" => text = Some(super::texts::read_text(Path::new(&value()?))?),
            "-bf" | "--binary-file" => text = Some(Text::from(super::texts::read_bytes(Path::new(&value()?))?)),
            _ => rest.push(word),
        }
    }
    let parsed = Side::from_words(rest).map_err(Error::Input)?;
    let side = Side { model: None, ..sides::complete(std::slice::from_ref(&parsed))?.remove(0) };
    let left_out = parsed.routes.keys().chain(parsed.untested.iter().map(|words| &words[0]));
    sides::not_tested(left_out).inspect(|warning| note!("warning: {warning}"));
    let Some(model) = sides::own_model(&parsed) else { bad_input!("-m is missing: name a model") };
    let Some(text) = text else { bad_input!("-f is missing: name a text") };
    let setup = common.setup()?;
    let model = sides::open_model(&model.map_err(Error::Input)?, &setup)?;
    let build = sides::open_build(&side, None, &setup)?;
    sides::cpu_warning(&build, &side).inspect(|warning| note!("warning: {warning}"));
    let run = Run::new(model, sides::with_default_threads(side), text);

    let mut harness = Harness::new([build.clone(), build]);
    if let Some(reason) =
        crate::case::rules::refusal(&run, &harness.facts(&run.model)?, harness.builds()[0].capabilities().max_sequences)
    {
        bad_input!("{reason}");
    }
    let scores = match harness.run(Which::A, &run)? {
        Ok(scores) => scores,
        Err(failure) if failure.kind == FailureKind::Unsupported => bad_input!("{failure}"),
        Err(failure) if failure.kind == FailureKind::OutOfMemory || failure.stage == Stage::Load => {
            return Err(Error::Unusable(failure.to_string()));
        }
        Err(failure) => {
            terminal::log(&format!("llama.cpp failed: {}", print::failure(&failure)));
            return Ok(Exit::Finding);
        }
    };
    if scores.rows.is_empty() {
        bad_input!(
            "the text has {} tokens, and a chunk needs {}; lower -c",
            scores.tokens.len(),
            scores.batching.chunk
        );
    }
    let (running, estimate) = scores.stock_lines();
    if common.json {
        print::json(&scores.summary());
    } else {
        say!("{running}");
        estimate.inspect(|estimate| say!("{estimate}"));
    }
    Ok(if scores.rows.iter().all(|row| row.finite) { Exit::Clean } else { Exit::Finding })
}
