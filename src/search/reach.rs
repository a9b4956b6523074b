//! Which models and knobs reach the operations that `--op` names. The build is asked, by a short audited run of each.

use std::collections::BTreeSet;

use super::Search;
use crate::case::{Case, Knob, Knobs, Model, Run, Text, rules};
use crate::compare::{Harness, Which};
use crate::error::{Error, Result, bad_input};
use crate::generate::SEEDS;
use crate::model::ModelFacts;
use crate::result::{Auditing, Verdict};
use crate::sys::Deadline;

/// One pass has many tokens and the next has one, since some graphs differ between the two.
const CHUNK: u32 = 6;

/// What chooses a graph's operations: the architecture, whether it has experts, and flash attention.
type Graph = (String, bool, bool);

fn graph(facts: &ModelFacts, is_flash: bool) -> Graph {
    (facts.architecture.clone(), facts.experts > 0, is_flash)
}

fn is_flash(run: &Run) -> bool {
    !run.side.knobs.is(Knob::FlashAttention, "off")
}

pub struct Reach {
    graphs: BTreeSet<Graph>,
    /// In capitals, as ggml has them.
    pub ops: BTreeSet<String>,
}

impl Reach {
    /// A graph that fails, or that there is no time for, may hold any operation. The inner error says that
    /// one of them is out of reach.
    pub fn survey(
        harness: &mut Harness,
        search: &Search,
        wanted: &[String],
        time: Deadline,
    ) -> Result<Result<Reach, Error>> {
        if !harness.builds()[0].capabilities().tracing {
            bad_input!("--op needs the library engine, since llama-perplexity doesn't show its operations");
        }
        let (mut reaching, mut met, mut is_whole) = (BTreeSet::new(), BTreeSet::new(), true);
        for run in runs(search) {
            let facts = harness.facts(&run.model)?;
            if rules::refusal(&run, &facts, harness.builds()[0].capabilities().max_sequences).is_some() {
                continue;
            }
            let reaches = match time.enforce(|| harness.audit(Which::A, &run, Auditing::Nodes))? {
                Some(Ok(scores)) => {
                    let audit = scores.audit.unwrap_or_default();
                    met.extend(audit.operations().map(String::from));
                    audit.operations().any(|op| wanted.iter().any(|name| name.eq_ignore_ascii_case(op)))
                }
                Some(Err(it)) if it.is_lack_of_support() || Verdict::of_failure(&it) == Verdict::Skipped => false,
                // Of so many architectures, some fail on any build.
                Some(Err(_)) if matches!(&run.model, Model::Generated(recipe) if recipe.blueprint.is_some()) => false,
                _ => {
                    is_whole = false;
                    true
                }
            };
            reaching.extend(reaches.then(|| graph(&facts, is_flash(&run))));
        }
        if let Some(absent) = wanted.iter().find(|name| is_whole && !met.contains(&name.to_uppercase())) {
            let met = Vec::from_iter(met).join(", ");
            return Ok(Err(Error::Input(format!(
                "these models and flags reach no operation {absent}; they reach {met}"
            ))));
        }
        Ok(Ok(Reach { graphs: reaching, ops: wanted.iter().map(|name| name.to_uppercase()).collect() }))
    }

    pub fn has_model(&self, facts: &ModelFacts) -> bool {
        [false, true].into_iter().any(|is_flash| self.graphs.contains(&graph(facts, is_flash)))
    }

    pub fn has_case(&self, case: &Case, facts: &ModelFacts) -> bool {
        [&case.a, &case.b].into_iter().any(|run| self.graphs.contains(&graph(facts, is_flash(run))))
    }
}

fn runs(search: &Search) -> Vec<Run> {
    let models: Vec<Model> = match &search.models {
        Some([model, _]) => vec![model.clone()],
        None => search.families.iter().flat_map(|family| search.aim.examples(family)).map(Model::Generated).collect(),
    };
    let sizes = [(Knob::Chunk, CHUNK), (Knob::Batch, CHUNK), (Knob::Ubatch, CHUNK - 1), (Knob::Chunks, 1)];
    let sides = ["off", "on"].map(|flash| {
        let knobs = Knobs::default().with(Knob::FlashAttention, flash).with(Knob::Devices, "none");
        let mut side = search.space.side(0, &knobs.with(Knob::Threads, 1));
        sizes.iter().for_each(|(knob, size)| side.knobs.set(*knob, size));
        side
    });
    let on_sides = |model: Model| sides.clone().map(|side| Run::new(model.clone(), side, Text::from(SEEDS[0])));
    models.into_iter().flat_map(on_sides).collect()
}
