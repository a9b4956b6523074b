//! The routes that have names. Relations draw these, and format 1 stores them, so their cases keep their hashes.

use serde::{Deserialize, Serialize};

use super::{Draft, History, Relation, Route, Step};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    /// As llama-perplexity does.
    Plain,
    /// Calls of these sizes, round and round.
    Pieces {
        sizes: Vec<u32>,
    },
    /// A prompt, then token by token.
    Stepwise {
        at: u32,
    },
    /// Up to `at`, then the rest.
    Split {
        at: u32,
    },
    /// At `at`, `count` draft tokens are decoded and removed again.
    Redo {
        at: u32,
        count: u32,
    },
    /// At `at`, the sequence is copied, and the copy goes on.
    Copy {
        at: u32,
    },
    /// At `at`, the state is saved, and restored into another sequence of the cleared memory.
    Restore {
        at: u32,
    },
    /// Each call holds `beside` tokens of another sequence, then `size` of the chunk.
    Interleave {
        size: u32,
        beside: u32,
    },
    /// Tokens before `at` are decoded `by` positions late, then shifted back.
    Shift {
        at: u32,
        by: u32,
    },
    /// Any other route.
    Steps(Vec<Step>),
    Served(History),
}

impl From<Pattern> for Route {
    fn from(pattern: Pattern) -> Route {
        let (prompt, rest) = (|at| Step::decode(0, Some(at)), |sequence| Step::decode(sequence, None));
        let in_calls = |calls, beside| Step::Decode { sequence: 0, to: None, calls, beside };
        let shift = |to| Step::Shift { sequence: 0, to };
        let steps = match pattern {
            Pattern::Plain => Vec::new(),
            Pattern::Pieces { sizes } => vec![in_calls(sizes, None)],
            Pattern::Stepwise { at } => vec![prompt(at), in_calls(vec![1], None)],
            Pattern::Split { at } => vec![prompt(at), rest(0)],
            Pattern::Redo { at, count } => {
                let draft = Step::Draft(Draft { sequence: 0, tokens: count });
                vec![prompt(at), draft, Step::Remove { sequence: 0, from: None }, rest(0)]
            }
            Pattern::Copy { at } => vec![prompt(at), Step::Copy { from: 0, to: 1 }, rest(1)],
            Pattern::Restore { at } => {
                vec![prompt(at), Step::Save { sequence: 0 }, Step::Clear, Step::Restore { sequence: 1 }, rest(1)]
            }
            Pattern::Interleave { size, beside } => {
                vec![in_calls(vec![size], Some(Draft { sequence: 1, tokens: beside }))]
            }
            Pattern::Shift { at, by } => vec![shift(by), prompt(at), shift(0), rest(0)],
            Pattern::Steps(steps) => steps,
            Pattern::Served(history) => return Route::served(history),
        };
        Route::of(steps)
    }
}

impl From<Route> for Pattern {
    fn from(route: Route) -> Pattern {
        if let Some(history) = route.history {
            return Pattern::Served(history);
        }
        let numbers = route.numbers();
        let mut likely = match numbers[..] {
            [] => vec![Pattern::Plain],
            [at] => vec![Pattern::Split { at }, Pattern::Copy { at }, Pattern::Restore { at }],
            [first, second] => vec![
                Pattern::Stepwise { at: first },
                Pattern::Redo { at: first, count: second },
                Pattern::Interleave { size: first, beside: second },
                Pattern::Shift { at: second, by: first },
            ],
            _ => Vec::new(),
        };
        likely.extend((!numbers.is_empty()).then_some(Pattern::Pieces { sizes: numbers }));
        likely.into_iter().find(|pattern| Route::from(pattern.clone()) == route).unwrap_or(Pattern::Steps(route.steps))
    }
}

impl Pattern {
    /// The relation that sets this route against its reference.
    pub fn relation(&self) -> Option<Relation> {
        Some(match self {
            Pattern::Pieces { .. } => Relation::Irregular,
            Pattern::Stepwise { .. } => Relation::Stepwise,
            Pattern::Redo { .. } => Relation::Redo,
            Pattern::Copy { .. } => Relation::Copy,
            Pattern::Restore { .. } => Relation::Restore,
            Pattern::Interleave { .. } => Relation::Interleave,
            Pattern::Shift { .. } => Relation::Shift,
            Pattern::Steps(_) => Relation::Slots,
            Pattern::Served(_) => Relation::Server,
            Pattern::Plain | Pattern::Split { .. } => return None,
        })
    }
}

#[cfg(test)]
impl Pattern {
    /// One of each name, for a chunk of 9 tokens and a batch of 4.
    pub fn examples(at: u32) -> Vec<Pattern> {
        vec![
            Pattern::Plain,
            Pattern::Pieces { sizes: vec![1, 3, 2] },
            Pattern::Pieces { sizes: vec![3, 1] },
            Pattern::Stepwise { at },
            Pattern::Split { at },
            Pattern::Redo { at, count: 9 - at },
            Pattern::Copy { at },
            Pattern::Restore { at },
            Pattern::Interleave { size: 1 + at % 2, beside: 2 },
            Pattern::Shift { at, by: 5 },
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_that_format_1_can_name_is_stored_under_that_name() {
        for pattern in (1..9).flat_map(Pattern::examples) {
            let json = serde_json::to_string(&pattern).unwrap();
            assert_eq!(serde_json::to_string(&serde_json::from_str::<Route>(&json).unwrap()).unwrap(), json);
        }
        let listed = r#"{"steps":[{"decode":{"sequence":0,"to":3}},{"decode":{"sequence":0}}]}"#;
        let route: Route = serde_json::from_str(listed).unwrap();
        assert_eq!(serde_json::to_string(&route).unwrap(), r#"{"split":{"at":3}}"#);
    }
}
