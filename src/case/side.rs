//! A side: a build and knob values, written like a shell line.

use std::collections::BTreeMap;
use std::fmt;
use std::iter::Peekable;

use super::inert::{self, Inert};
use super::knob_table::{Kind, Knob};
use super::knobs::Knobs;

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

/// A parsed side, and the flags left out of it because they can't touch logits.
#[derive(Debug)]
pub struct ParsedSide {
    pub side: Side,
    pub dropped: Vec<String>,
}

const LOAD_MODES: &[&str] = &["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"];

type Words = Peekable<std::vec::IntoIter<String>>;

impl Side {
    pub fn parse(line: &str) -> Result<ParsedSide, String> {
        Side::from_words(Side::split(line)?)
    }

    pub fn split(line: &str) -> Result<Vec<String>, String> {
        // A command pasted from a terminal may bring its prompt along.
        let line = line.trim_start().strip_prefix("$ ").unwrap_or(line);
        shlex::split(&line.replace("\\\r\n", " ").replace("\\\n", " ")).ok_or_else(|| "a quote is left open".to_owned())
    }

    pub fn from_words(words: Vec<String>) -> Result<ParsedSide, String> {
        if words.iter().any(|word| word.contains('\0')) {
            return Err("a side can't hold a NUL byte".into());
        }
        let mut words = words.into_iter().peekable();
        let mut parsed = ParsedSide { side: Side::default(), dropped: Vec::new() };
        while let Some((name, value)) = words.peek().and_then(|word| assignment(word)) {
            words.next();
            match Knob::named(&name).filter(|knob| knob.is_switch()) {
                Some(knob) => parsed.side.knobs.set(knob, knob.canonical(&value)?),
                None => drop(parsed.side.variables.insert(name, value)),
            }
        }
        parsed.side.build = words.next_if(|word| !word.starts_with('-'));
        while let Some(word) = words.next() {
            parsed.take_flag(word, &mut words)?;
        }
        Ok(parsed)
    }

    /// Whether this is a server or chat command, whose `-c` is only an upper bound.
    pub fn is_pasted(&self) -> bool {
        let program = self.build.as_deref().and_then(|build| build.rsplit('/').next());
        program.is_some_and(|name| {
            ["llama-server", "llama-cli", "llama-completion", "llama-run", "llama-mtmd-cli", "llama-simple-chat"]
                .contains(&name.trim_end_matches(".exe"))
        })
    }

    /// The variables that a process running this side gets.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let switches = self.knobs.iter().filter(|(knob, _)| knob.is_switch());
        switches.map(|(knob, value)| (knob.spelling().into(), value.into())).chain(self.variables.clone()).collect()
    }
}

impl ParsedSide {
    fn take_flag(&mut self, word: String, words: &mut Words) -> Result<(), String> {
        if !word.starts_with('-') {
            return Err(format!("expected a flag, not {word:?}"));
        }
        // llama.cpp reads `_` in a long flag as `-`.
        let flag = if word.starts_with("--") { word.replace('_', "-") } else { word.clone() };
        let mut value = || words.next().ok_or_else(|| format!("{flag} needs a value"));
        match (flag.as_str(), find_flag(&flag)) {
            ("-m" | "--model", _) => self.side.model = Some(value()?),
            ("--load-mode" | "-lm", _) => {
                let mode = value()?;
                if !LOAD_MODES.contains(&mode.as_str()) {
                    return Err(format!("{flag} takes one of {}, not {mode:?}", LOAD_MODES.join(", ")));
                }
                self.side.knobs.set(Knob::NoMmap, if mode == "auto" || mode.contains("mmap") { "off" } else { "on" });
            }
            (_, Some((knob, Some(implied)))) => self.side.knobs.set(knob, implied),
            // Older builds take a bare `-fa`.
            (_, Some((Knob::FlashAttention, _))) => {
                let value = words.next_if(|next| !next.starts_with('-')).unwrap_or("on".into());
                self.set(Knob::FlashAttention, &value)?;
            }
            (_, Some((knob, None))) => self.set(knob, &value()?)?,
            (_, None) => {
                let inert = inert::classify(&flag);
                let mut values = Vec::new();
                if inert == Some(Inert::FreeText) {
                    values.push(value()?);
                }
                values.extend(std::iter::from_fn(|| words.next_if(|next| is_value(next))));
                match inert {
                    Some(_) => self.dropped.push(word),
                    None => self.side.unknown.extend([word].into_iter().chain(values)),
                }
            }
        }
        Ok(())
    }

    fn set(&mut self, knob: Knob, typed: &str) -> Result<(), String> {
        let pasted = self.side.is_pasted();
        let knobs = &mut self.side.knobs;
        let value = match (knob, typed) {
            // These ask llama.cpp to choose, which is what an unset knob does.
            (Knob::Threads | Knob::BatchThreads, "-1" | "0") | (Knob::Chunks, "-1") | (Knob::GpuLayers, "auto") => None,
            (Knob::Chunk, "0") if pasted => None,
            (Knob::GpuLayers, "all" | "-1") => Some("999"),
            (Knob::FlashAttention, "1" | "true" | "enabled") => Some("on"),
            (Knob::FlashAttention, "0" | "false" | "disabled") => Some("off"),
            _ => Some(typed),
        };
        match (value, knobs.get(knob), knob.spec().kind) {
            (None, ..) => knobs.unset(knob),
            (Some(more), Some(earlier), Kind::List { accumulates: true }) => {
                knobs.set(knob, knob.canonical(&format!("{earlier},{more}"))?);
            }
            (Some(value), ..) => knobs.set(knob, knob.canonical(value)?),
        }
        Ok(())
    }
}

/// The knob that a flag sets, and the value that the flag itself implies.
fn find_flag(flag: &str) -> Option<(Knob, Option<&'static str>)> {
    Knob::ALL.iter().find_map(|&knob| match (knob.spec().flags.contains(&flag), knob.spec().kind) {
        (true, Kind::Toggle { .. }) => Some((knob, Some("on"))),
        (true, _) => Some((knob, None)),
        (false, Kind::Toggle { off }) if off.contains(&flag) => Some((knob, Some("off"))),
        _ => None,
    })
}

fn is_value(word: &str) -> bool {
    !word.starts_with('-') || word.parse::<f64>().is_ok()
}

pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn assignment(word: &str) -> Option<(String, String)> {
    let (name, value) = word.split_once('=').filter(|(name, _)| is_variable_name(name))?;
    Some((name.into(), value.into()))
}

/// A word as a shell must see it.
pub fn quote(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-+=:,./@%".contains(c);
    if !word.is_empty() && word.chars().all(plain) {
        return word.to_owned();
    }
    // Line breaks go between double quotes, so that no backslash before one reads as a continuation.
    format!("'{}'", word.replace('\0', "").replace('\'', r"'\''").replace('\n', "'\"\n\"'"))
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

    fn parse(line: &str) -> Side {
        Side::parse(line).unwrap().side
    }

    #[test]
    fn a_pasted_server_command_keeps_only_what_touches_logits() {
        let line = "$ GGML_CUDA_DISABLE_GRAPHS=1 HRX_MODE=fast ./bin/llama-server -m 'my model.gguf' \\\n  \
                    --host 0.0.0.0 --port 8080 -c 8192 --temp 0.7 -fa -n -1 -p '-x' --jinja -ot a=CPU -ot b=CPU";
        let ParsedSide { side, dropped } = Side::parse(line).unwrap();
        assert!(side.is_pasted());
        assert_eq!(dropped, ["--host", "--port", "--temp", "-n", "-p", "--jinja"]);
        assert_eq!(
            side.to_string(),
            "GGML_CUDA_DISABLE_GRAPHS=1 HRX_MODE=fast ./bin/llama-server -m 'my model.gguf' -c 8192 -fa on -ot a=CPU,b=CPU"
        );
    }

    #[test]
    fn an_unknown_flag_is_kept_with_its_values() {
        assert_eq!(parse("--lora x.gguf -t 2 --fork-flag").unknown, ["--lora", "x.gguf", "--fork-flag"]);
    }

    #[test]
    fn a_bad_value_names_the_flag_and_what_it_takes() {
        assert_eq!(Side::parse("-ub 0").unwrap_err(), "-ub takes a whole number from 1 to 1048576, not \"0\"");
        assert_eq!(Side::parse("-t").unwrap_err(), "-t needs a value");
        assert!(Side::parse("-lm banana").unwrap_err().starts_with("-lm takes one of auto, none, mmap"));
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
