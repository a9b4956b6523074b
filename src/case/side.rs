//! A side: a build and knob values, written like a shell line.

use std::collections::BTreeMap;
use std::fmt;

use super::invocation::is_pasted_program;
use super::{Help, Invocation, Knobs, ParsedSide, quote, shell};

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Side {
    /// Variables that the knob table doesn't know.
    pub variables: BTreeMap<String, String>,
    /// As typed. In a case it is only a label: the command line chooses the code that runs.
    pub build: Option<String>,
    /// The side's own `-m`. In a case, the run's model takes its place.
    pub model: Option<String>,
    pub knobs: Knobs,
    /// Flags that the knob table doesn't know, with their values. Only the tool engine takes them.
    pub unknown: Vec<String>,
}

impl Side {
    /// Without the help of the side's program.
    pub fn parse(line: &str) -> Result<ParsedSide, String> {
        Side::from_words(shell::split(line)?)
    }

    pub fn from_words(words: Vec<String>) -> Result<ParsedSide, String> {
        ParsedSide::new(Invocation::read(words)?, &Help::default())
    }

    /// Whether this is a server, chat or benchmark command, whose `-c` is only an upper bound.
    pub fn is_pasted(&self) -> bool {
        self.build.as_deref().is_some_and(is_pasted_program)
    }

    /// The variables that a process running this side gets.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let switches = self.knobs.iter().filter(|(knob, _)| knob.is_switch());
        switches.map(|(knob, value)| (knob.spelling().into(), value.into())).chain(self.variables.clone()).collect()
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words: Vec<String> =
            self.environment().iter().map(|(name, value)| format!("{name}={}", quote(value))).collect();
        let model = self.model.iter().flat_map(|path| ["-m".to_owned(), path.clone()]);
        let flags = self.knobs.iter().filter(|(knob, _)| !knob.is_switch()).flat_map(|(k, v)| Knobs::words(k, v));
        // Unknown flags come first: after a bare `-fa` or another flag's values they could read differently.
        let rest = self.build.iter().chain(&self.unknown).cloned().chain(model).chain(flags);
        words.extend(rest.map(|word| quote(&word)));
        f.write_str(&words.join(" "))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::case::{Kind, Knob};

    fn parse(line: &str) -> Side {
        Side::parse(line).unwrap().side
    }

    fn setting() -> impl Strategy<Value = (Knob, String)> {
        proptest::sample::select(Knob::ALL).prop_flat_map(|knob| {
            let value = match knob.spec().kind {
                Kind::Count { min, max } => (min..=max).prop_map(|n| n.to_string()).boxed(),
                Kind::Choice(choices) => proptest::sample::select(choices).prop_map(String::from).boxed(),
                Kind::Toggle { off: [] } => Just("on".to_owned()).boxed(),
                Kind::Toggle { .. } => "on|off".boxed(),
                Kind::Number => (-9f32..9e6).prop_map(|n| n.to_string()).boxed(),
                Kind::List { .. } => r#"[a-z0-9=\\.|() '"$]{1,9}(,[A-Z0-9]{1,4})?"#.boxed(),
                Kind::Switch { .. } => "[0-9]".boxed(),
            };
            (Just(knob), value)
        })
    }

    proptest! {
        #![proptest_config(crate::seeded_properties(512))]

        #[test]
        fn a_side_prints_and_parses_back_to_itself(
            settings in proptest::collection::vec(setting(), 0..12),
            variables in proptest::collection::btree_map("X_[A-Z]{1,4}", "[^\0]{0,8}", 0..3),
            build in proptest::option::of("[a-z/][^\0=]{0,12}"),
            model in proptest::option::of("[^\0]{0,12}"),
            unknown in proptest::option::of("[a-z][^\0]{0,6}"),
        ) {
            let knobs = settings.into_iter().fold(Knobs::default(), |knobs, (knob, value)| knobs.with(knob, value));
            let unknown = unknown.map_or(Vec::new(), |value| vec!["--fork-flag".into(), value]);
            let side = Side { variables, build, model, knobs, unknown };
            prop_assert_eq!(parse(&side.to_string()), side);
        }
    }
}
