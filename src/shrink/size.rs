//! What "smaller" means.

use crate::case::{Case, Kind, Knob, Knobs, Model, Outputs, Request, Route, Run, Step};
use crate::model::families;

/// Ordered by its fields, first to last. Each step of the shrinker lowers it, so shrinking ends.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size {
    pub tokens: u64,
    /// Of a long route: its kinds of call, and then the bulk of its steps.
    steps: (usize, usize),
    sequences: u64,
    /// Knobs off their simplest values, and those in which the sides differ.
    knobs: usize,
    model: (usize, u64),
    /// How far those knobs and the route are from their smallest values.
    values: u64,
    odd_characters: u64,
    bytes: u64,
}

impl Size {
    /// Whether it is smaller in more than its model and its text.
    pub fn is_much_below(&self, other: &Size) -> bool {
        (self.tokens, self.sequences, self.knobs) < (other.tokens, other.sequences, other.knobs)
    }

    pub fn of(case: &Case) -> Size {
        let sum = |measure: &dyn Fn(&Run) -> u64| case.runs().map(measure).sum::<u64>();
        let settings: Vec<u64> = case.runs().flat_map(|run| settings(&run.side.knobs)).collect();
        let unknown = sum(&|run| (run.side.variables.len() + run.side.unknown.len()) as u64) as usize;
        let oddity = |byte: &u8| match byte {
            b'a'..=b'z' | b' ' => 0,
            b'!'..=b'~' => 1,
            _ => 2,
        };
        Size {
            tokens: sum(&|run| run.batching().tokens()),
            steps: bulk(&case.b.route),
            sequences: sum(&|run| run.batching().sequences.into()),
            knobs: settings.len() + unknown + case.a.side.knobs.differences(&case.b.side.knobs).len(),
            model: match &case.a.model {
                Model::Generated(recipe) => {
                    (families().iter().take_while(|family| **family != recipe.family).count(), recipe.complexity())
                }
                _ => (usize::MAX, 0),
            },
            values: settings.iter().sum::<u64>() + sum(&|run| run.route.numbers().into_iter().map(u64::from).sum()),
            odd_characters: sum(&|run| run.text.iter().map(oddity).sum()),
            bytes: sum(&|run| run.text.len() as u64),
        }
    }
}

/// A named route has none.
fn bulk(route: &Route) -> (usize, usize) {
    let of_step = |step: &Step| match step {
        Step::Batch { parts, rounds, mixed, outputs } => {
            let extras = [*rounds > 1, *mixed, *outputs != Outputs::All];
            1 + 2 * parts.len() + extras.into_iter().filter(|is_there| *is_there).count()
        }
        Step::Cut { .. } | Step::Abort { .. } => 5,
        Step::Checkpoint { on_device: true, .. } => 3,
        _ => 2,
    };
    let of_request = |request: &Request| 2 + request.completion().map_or(0, |it| it.simpler().len());
    let requests = route.history.iter().flat_map(|history| &history.requests).map(of_request);
    let steps =
        route.steps.iter().map(of_step).chain(requests).sum::<usize>() + route.sequences().unwrap_or(0) as usize;
    if route.is_free_form() { (route.cache_calls().len(), steps) } else { (0, 0) }
}

/// The rank of each value that isn't its knob's simplest.
fn settings(knobs: &Knobs) -> Vec<u64> {
    let batching = knobs.batching();
    let is_simplest = |knob: Knob| match knob {
        Knob::Chunk | Knob::Chunks => true,
        Knob::Batch => knobs.count(knob) == Some(batching.chunk * batching.sequences),
        // A default that is spelled out still counts, since older builds may lack the knob.
        _ if knob.spec().simplest.is_none() => !knobs.is_set(knob),
        _ => knobs.get(knob) == knob.simplest(),
    };
    let rank = |knob: Knob| {
        let value = knobs.get(knob).unwrap_or_default();
        match knob.spec().kind {
            Kind::Count { .. } => value.parse().unwrap_or(0),
            Kind::Choice(choices) => choices.iter().position(|choice| *choice == value).unwrap_or(0) as u64,
            _ => value.len() as u64,
        }
    };
    Knob::ALL.iter().copied().filter(|knob| !is_simplest(*knob)).map(rank).collect()
}
