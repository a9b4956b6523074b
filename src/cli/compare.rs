//! `pplfuzz compare`

use std::path::PathBuf;

use clap::Args;

use super::sides::SideArguments;
use super::{Common, print};
use crate::compare::{Harness, Mode};
use crate::error::{Error, Exit, Result};
use crate::result::{Comparison, FailureKind, Stage, Verdict};
use crate::sys::terminal::{note, say};

#[derive(Debug, Args)]
pub struct Arguments {
    /// The text
    #[arg(short, long, value_name = "TEXT")]
    file: PathBuf,
    #[command(flatten)]
    sides: SideArguments,
    #[command(flatten)]
    common: Common,
}

pub fn run(arguments: Arguments) -> Result<Exit> {
    let (case, builds) = arguments.sides.case(&arguments.file, &arguments.common.setup()?)?;
    let mut comparison = Harness::new(builds).compare(&case, Mode::MeasureNoise)?;
    require_compared(&comparison)?;
    if arguments.common.json {
        comparison.difference.iter_mut().for_each(|difference| difference.kl_by_position.clear());
        print::json(&comparison);
    } else {
        say!("{}", print::comparison(&comparison).trim_end());
    }
    if comparison.shared {
        note!("both sides fail alike, which is no difference between them");
        return Ok(Exit::NothingCompared);
    }
    Ok(if comparison.is_finding(&case) { Exit::Finding } else { Exit::Clean })
}

/// Turns a case that the user gave, and that couldn't be run, into the error that says why.
pub fn require_compared(comparison: &Comparison) -> Result<()> {
    let reason = comparison.remark.clone().unwrap_or_default();
    match (comparison.verdict, comparison.failure()) {
        (Verdict::Refused, Some(failure)) if comparison.shared && failure.stage == Stage::Load => {
            Err(Error::Unusable(failure.to_string()))
        }
        (Verdict::Skipped, _) if comparison.failures().any(|failure| failure.kind == FailureKind::OutOfMemory) => {
            Err(Error::Unusable(format!("out of memory: {reason}")))
        }
        (Verdict::Skipped, _) => Err(Error::Input(reason)),
        _ => Ok(()),
    }
}
