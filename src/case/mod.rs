//! What is compared, as plain data: knobs, sides, steps, runs, relations and cases.

mod call;
pub mod cost;
mod flags;
mod help;
mod history;
mod idle;
mod invocation;
mod knob;
mod knob_table;
mod knobs;
mod liberty;
pub mod limits;
mod pattern;
#[cfg(test)]
mod reference;
mod relation;
mod repair;
mod role;
mod route;
pub mod rules;
mod sequences;
pub mod shell;
mod side;
mod step;
mod text;

use std::collections::BTreeSet;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::path::PathBuf;

pub use call::{Call, Content, ContextCall, Span, State};
pub use flags::{Download, ParsedSide};
pub use help::Help;
pub use history::{Completion, History, Prompt, Request};
pub use idle::Idle;
pub use invocation::{Invocation, is_pasted_program, is_variable_name, program_name, split_subcommand};
pub use knob_table::{Conversion, Draw, EXPERT_TENSORS, Kind, Knob, Scope};
pub use knobs::{Batching, Knobs};
pub use liberty::Liberty;
pub use pattern::Pattern;
pub use relation::{Expect, Needs, Relation, Together};
pub use route::Route;
pub use sequences::{MAX_SHIFTED_POSITION, Sequences, row_names};
pub use shell::quote;
pub use side::Side;
pub use step::{Draft, Mode, Outputs, Part, Step};
pub use text::Text;

use crate::model::Recipe;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Model {
    Generated(Recipe),
    /// A user's GGUF file, which a finding records by path and hash.
    File(PathBuf),
    /// A small stand-in for a user's file, which a finding carries along.
    Twin(PathBuf),
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Model::Generated(recipe) => recipe.fmt(f),
            Model::File(path) => path.display().fmt(f),
            Model::Twin(_) => f.write_str("a twin of the given model, with random weights"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Run {
    pub model: Model,
    pub side: Side,
    pub text: Text,
    pub route: Route,
    /// Earlier runs in the same worker, which have no preludes of their own. Each leaves its context to the next
    /// if that has the same model and context settings.
    pub prelude: Vec<Run>,
}

impl Run {
    pub fn new(model: Model, side: Side, text: Text) -> Run {
        Run { model, side, text, route: Route::default(), prelude: Vec::new() }
    }

    pub fn batching(&self) -> Batching {
        self.side.knobs.batching()
    }

    /// Sequences in its context.
    pub fn sequences(&self) -> u32 {
        self.route.sequences().unwrap_or(self.batching().sequences)
    }

    /// Its side as a server takes it, whose `-c` holds all slots.
    pub fn served_side(&self, history: &History) -> Side {
        let (mut side, batching) = (self.side.clone(), self.batching());
        side.knobs.set(Knob::Chunk, history.context(batching));
        side.knobs.set(Knob::Batch, batching.batch);
        [Knob::Chunks, Knob::ParseSpecial].into_iter().for_each(|knob| side.knobs.unset(knob));
        side
    }

    /// An empty context for it.
    pub fn context(&self) -> Sequences {
        Sequences::new(self.batching(), true).with_snapshots(self.side.knobs.count(Knob::Snapshots).unwrap_or(0))
    }

    pub fn liberties(&self) -> BTreeSet<Liberty> {
        let mut context = self.context();
        self.route.steps.iter().for_each(|step| drop(context.apply(step)));
        context.liberties().clone()
    }

    /// Its route without the steps that take this liberty.
    pub fn route_without(&self, liberty: Liberty) -> Route {
        let mut context = self.context();
        let is_kept = |step: &&Step| {
            let mut after = context.clone();
            let is_kept = after.apply(step).is_some() && !after.liberties().contains(&liberty);
            context = if is_kept { after } else { context.clone() };
            is_kept
        };
        Route::of(self.route.steps.iter().filter(is_kept).cloned().collect()).repaired(self.batching())
    }

    /// Its prelude, then itself.
    pub fn in_order(&self) -> impl Iterator<Item = &Run> {
        self.prelude.iter().chain([self])
    }
}

/// Two runs and their relation. Run `a` goes to the first build, and `b` to the second.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Case {
    pub a: Run,
    pub b: Run,
    pub relation: Relation,
    pub expect: Expect,
}

impl Case {
    /// A run against itself.
    pub fn repeating(run: &Run) -> Case {
        Case { a: run.clone(), b: run.clone(), relation: Relation::Repeat, expect: Expect::Identical }
    }

    /// A run against itself under the audit.
    pub fn auditing(run: &Run) -> Case {
        Case { relation: Relation::Kernels, expect: Relation::Kernels.expect(), ..Case::repeating(run) }
    }

    /// Every run, preludes included.
    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.a.in_order().chain(self.b.in_order())
    }

    /// A copy with every run, preludes included, edited alike.
    pub fn edited(&self, mut edit: impl FnMut(&mut Run)) -> Case {
        let mut case = self.clone();
        for run in [&mut case.a, &mut case.b] {
            run.prelude.iter_mut().for_each(&mut edit);
            edit(run);
        }
        case
    }

    /// A copy in which every run on side A's model has this one instead.
    pub fn with_model(&self, model: &Model) -> Case {
        self.edited(|run| {
            if run.model == self.a.model {
                run.model = model.clone();
            }
        })
    }

    /// A copy in which every run with the text `old` has `new` instead.
    pub fn with_text(&self, old: &Text, new: &Text) -> Case {
        self.edited(|run| {
            if run.text == *old {
                run.text = new.clone();
            }
        })
    }

    /// A copy with a knob set alike on every run.
    pub fn with_knob(&self, knob: Knob, value: Option<&str>) -> Case {
        self.edited(|run| run.side.knobs.put(knob, value))
    }

    /// A copy whose sides name these builds.
    pub fn on_builds(&self, names: [&str; 2]) -> Case {
        let [a, b] = names.map(|name| self.edited(|run| run.side.build = Some(name.to_owned())));
        Case { a: a.a, ..b }
    }

    pub fn chunk_tokens(&self) -> u32 {
        self.a.batching().chunk
    }

    pub fn recipe(&self) -> Option<&Recipe> {
        match &self.a.model {
            Model::Generated(recipe) => Some(recipe),
            _ => None,
        }
    }
}

/// A quick hash that is the same in every process of one release. It is not for stored files.
pub fn fingerprint(value: &impl Hash) -> u64 {
    let mut hasher = xxhash_rust::xxh3::Xxh3Default::new();
    value.hash(&mut hasher);
    hasher.finish()
}
