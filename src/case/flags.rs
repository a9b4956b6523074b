//! A side's flags, to its knobs and to what else they ask for.

use std::collections::BTreeMap;
use std::iter::Peekable;

use super::help::{Help, Listing};
use super::invocation::Invocation;
use super::knob_table::{Kind, Knob};
use super::role::{self, Role};
use super::{Relation, Side, shell};

/// A parsed side, and what its command says besides.
#[derive(Clone, Debug, Default)]
pub struct ParsedSide {
    pub side: Side,
    /// Flags that can't touch logits.
    pub dropped: Vec<String>,
    /// The words before the program, and those after the end of its command.
    pub other_commands: Vec<String>,
    /// Flags that the program takes and that no knob stands for, each with its values.
    pub untested: Vec<Vec<String>>,
    /// Flags that choose routes, and the relations that take those.
    pub routes: BTreeMap<String, &'static [Relation]>,
    /// `-np`
    pub slots: Option<u32>,
    /// Where llama-bench is given a list for a knob: each value but the last, which the side has.
    pub alternatives: Vec<(Knob, String)>,
    pub download: Download,
    pub chat: Chat,
}

/// A model that llama.cpp would fetch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Download {
    /// `-hf`
    pub repository: Option<String>,
    /// `-hff`
    pub file: Option<String>,
    /// `-mu` or `-dr`
    pub address: Option<String>,
}

/// How the program turns a chat into a prompt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chat {
    /// A Jinja template, or the name of one that llama.cpp has.
    pub template: Option<String>,
    pub template_file: Option<String>,
    /// A JSON object.
    pub template_arguments: Option<String>,
}

/// A finding is made to be published, so a pasted command loses the variables with such a word in their names.
const SECRETS: &[&str] = &["KEY", "APIKEY", "TOKEN", "SECRET", "PASS", "PASSWORD"];
const LOAD_MODES: &[&str] = &["auto", "none", "mmap", "mlock", "mmap+mlock", "dio"];

type Words = Peekable<std::vec::IntoIter<String>>;

impl ParsedSide {
    /// `help` is that of the invocation's program, and may be empty.
    pub fn new(mut invocation: Invocation, help: &Help) -> Result<ParsedSide, String> {
        let mut parsed = ParsedSide::default();
        let mut words = Vec::new();
        for (name, value) in std::mem::take(&mut invocation.variables) {
            let turned_off =
                name.strip_prefix("LLAMA_ARG_NO_").and_then(|it| help.of_variable(&format!("LLAMA_ARG_{it}")));
            let is_secret = invocation.pasted_program().is_some() && name.split('_').any(|it| SECRETS.contains(&it));
            match (Knob::named(&name).filter(|knob| knob.is_switch()), help.of_variable(&name), turned_off) {
                (Some(knob), ..) => parsed.side.knobs.set(knob, knob.canonical(&value)?),
                (_, Some(listing), _) => words.extend(listing.words_for(&value)),
                (.., Some(listing)) => words.extend(listing.words_for("0")),
                _ if is_secret => parsed.dropped.push(name),
                _ if name.starts_with("LLAMA_ARG_") && !help.is_empty() => parsed.untested.push(vec![name]),
                _ => drop(parsed.side.variables.insert(name, value)),
            }
        }
        words.append(&mut invocation.flags);
        parsed.side.build = invocation.build.clone();
        let mut words = words.into_iter().peekable();
        while let Some(word) = words.next().filter(|word| !shell::ends_command(word)) {
            match shell::is_operator(&word) {
                true => drop(words.next_if(|file| word.ends_with(['<', '>']) && !file.starts_with('-'))),
                false => parsed.take_flag(word, &mut words, help)?,
            }
        }
        parsed.other_commands = std::mem::take(&mut invocation.launchers).into_iter().chain(words).collect();
        for path in parsed.side.model.iter_mut().chain(&mut parsed.chat.template_file) {
            *path = invocation.path(path);
        }
        Ok(parsed)
    }

    fn take_flag(&mut self, word: String, words: &mut Words, help: &Help) -> Result<(), String> {
        if !word.starts_with('-') {
            return Err(format!("expected a flag, not {word:?}"));
        }
        let (typed, attached) = word.split_once('=').map_or((word.as_str(), None), |(flag, it)| (flag, Some(it)));
        // llama.cpp reads `_` in a long flag as `-`.
        let flag = if typed.starts_with("--") { typed.replace('_', "-") } else { typed.to_owned() };
        let listing = help.of(&flag);
        // Without a value, a flag's other spellings may mean its opposite.
        let synonyms = listing.iter().filter(|it| it.values() > 0).flat_map(|it| &it.spellings).map(String::as_str);
        let spellings = || [flag.as_str()].into_iter().chain(synonyms.clone());
        let (knob, role) = (spellings().find_map(find_flag), spellings().find_map(Role::of));
        let values = match attached {
            Some(value) => vec![value.to_owned()],
            None => take_values(&flag, listing, knob, words)?,
        };
        let value = values.first().cloned();
        match flag.as_str() {
            "-m" | "--model" if value.as_ref().is_some_and(|paths| self.items(paths).len() > 1) => {
                return Err(format!("{flag} lists several models; name one"));
            }
            "-m" | "--model" => self.side.model = value,
            "-hf" | "-hfr" | "--hf-repo" => self.download.repository = value,
            "-hff" | "--hf-file" => self.download.file = value,
            "-mu" | "--model-url" | "-dr" | "--docker-repo" => self.download.address = value,
            "--load-mode" | "-lm" => {
                for mode in self.items(&value.unwrap_or_default()) {
                    if !LOAD_MODES.contains(&mode.as_str()) {
                        return Err(format!("{flag} takes one of {}, not {mode:?}", LOAD_MODES.join(", ")));
                    }
                    self.set(Knob::NoMmap, if mode == "auto" || mode.contains("mmap") { "off" } else { "on" })?;
                }
            }
            _ => match (knob, role) {
                (Some((knob, implied)), _) => self.take_knob(knob, implied, value.as_deref())?,
                (_, Some(role)) => self.take_role(&flag, role, values),
                _ if attached.is_some() && listing.is_none() => self.side.unknown.push(word),
                _ if listing.is_none() => self.side.unknown.extend([word].into_iter().chain(values)),
                _ => self.untested.push([flag].into_iter().chain(values).collect()),
            },
        }
        Ok(())
    }

    fn take_role(&mut self, flag: &str, role: Role, values: Vec<String>) {
        let value = values.first().cloned();
        let is_off = matches!(value.as_deref(), Some("0" | "none"));
        match flag {
            "-np" | "--parallel" => self.slots = value.and_then(|slots| slots.parse().ok()),
            "--chat-template" => self.chat.template = value,
            "--chat-template-file" => self.chat.template_file = value,
            "--chat-template-kwargs" => self.chat.template_arguments = value,
            _ => {}
        }
        let is_one_slot = self.slots == Some(1) && matches!(flag, "-np" | "--parallel");
        match role {
            Role::Routes(_) if is_off || is_one_slot => drop(self.routes.insert(flag.to_owned(), &[])),
            Role::Routes(relations) => drop(self.routes.insert(flag.to_owned(), relations)),
            Role::Untested => self.untested.push([flag.to_owned()].into_iter().chain(values).collect()),
            Role::Inert => self.dropped.push(flag.to_owned()),
        }
    }

    fn is_benchmark(&self) -> bool {
        self.side.build.as_deref().is_some_and(|it| super::program_name(it) == "llama-bench")
    }

    /// llama-bench runs once for each item of a list. There is always one.
    fn items(&self, value: &str) -> Vec<String> {
        if self.is_benchmark() { value.split(',').map(String::from).collect() } else { vec![value.to_owned()] }
    }

    fn take_knob(&mut self, knob: Knob, implied: Option<&str>, value: Option<&str>) -> Result<(), String> {
        let Some(value) = value else { return self.set(knob, implied.unwrap_or("on")) };
        for item in self.items(value) {
            match (implied, knob.spec().kind) {
                (Some(implied), _) => {
                    let is_on = on_or_off(&item).ok_or(format!("{} takes 0 or 1, not {item:?}", knob.spelling()))?;
                    self.set(knob, if is_on == (implied == "on") { "on" } else { "off" })?;
                }
                (_, Kind::List { accumulates }) if self.is_benchmark() => {
                    self.set(knob, &item.replace(if accumulates { ';' } else { '/' }, ","))?;
                }
                // The ends of a range such as `1-8+1`.
                (_, Kind::Count { .. }) if self.is_benchmark() && !item.starts_with('-') => {
                    item.split(['-', '+', '*']).take(2).try_for_each(|end| self.set(knob, end))?;
                }
                _ => self.set(knob, &item)?,
            }
        }
        Ok(())
    }

    fn set(&mut self, knob: Knob, typed: &str) -> Result<(), String> {
        let (is_pasted, is_benchmark) = (self.side.is_pasted(), self.is_benchmark());
        let knobs = &mut self.side.knobs;
        let value = match (knob, typed) {
            // These ask llama.cpp to choose, which is what an unset knob does.
            (Knob::Threads | Knob::BatchThreads, "-1" | "0") | (Knob::Chunks, "-1") | (Knob::GpuLayers, "auto") => None,
            (Knob::Chunk, "0") if is_pasted => None,
            (Knob::Devices, "auto") if is_benchmark => None,
            (Knob::GpuLayers, "all" | "-1" | "-2") => Some("999"),
            (Knob::FlashAttention, "-1") => Some("auto"),
            (Knob::FlashAttention, _) => Some(on_or_off(typed).map_or(typed, |on| if on { "on" } else { "off" })),
            _ => Some(typed),
        };
        let earlier = knobs.get(knob).filter(|_| knobs.is_set(knob)).map(String::from);
        match (value, earlier, knob.spec().kind) {
            (None, ..) => knobs.unset(knob),
            (Some(more), Some(earlier), Kind::List { accumulates: true }) if !is_benchmark => {
                knobs.set(knob, knob.canonical(&format!("{earlier},{more}"))?);
            }
            (Some(value), earlier, _) => {
                self.alternatives.extend(earlier.filter(|_| is_benchmark).map(|earlier| (knob, earlier)));
                knobs.set(knob, knob.canonical(value)?);
            }
        }
        Ok(())
    }
}

/// As many as the program's help says. For a flag that it doesn't list, we go by what we know of it.
fn take_values(
    flag: &str,
    listing: Option<&Listing>,
    knob: Option<(Knob, Option<&str>)>,
    words: &mut Words,
) -> Result<Vec<String>, String> {
    const WITH_ONE_VALUE: &[&str] = &[
        "-m",
        "--model",
        "-hf",
        "-hfr",
        "--hf-repo",
        "-hff",
        "--hf-file",
        "-mu",
        "--model-url",
        "-dr",
        "--docker-repo",
        "-lm",
        "--load-mode",
    ];
    let (needed, optional) = match (listing, knob) {
        // Older builds take it bare.
        (_, Some((Knob::FlashAttention, _))) => (0, 1),
        (Some(listing), _) if listing.may_be_bare() => (0, 1),
        (Some(listing), _) => (listing.values(), 0),
        (_, Some((_, implied))) => (usize::from(implied.is_none()), 0),
        _ if WITH_ONE_VALUE.contains(&flag) => (1, 0),
        _ => (usize::from(role::takes_free_text(flag)), usize::MAX),
    };
    let mut values: Vec<String> = words.by_ref().take(needed).collect();
    if values.len() < needed {
        return Err(format!(
            "{flag} needs {}",
            if needed == 1 { "a value".into() } else { format!("{needed} values") }
        ));
    }
    let is_value = |word: &String| (!word.starts_with('-') || word.parse::<f64>().is_ok()) && !shell::is_operator(word);
    values.extend(std::iter::from_fn(|| words.next_if(is_value)).take(optional));
    Ok(values)
}

fn on_or_off(word: &str) -> Option<bool> {
    match word {
        "1" | "on" | "true" | "enabled" => Some(true),
        "0" | "off" | "false" | "disabled" => Some(false),
        _ => None,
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str, help: &str) -> ParsedSide {
        ParsedSide::new(Invocation::read(shell::split(line).unwrap()).unwrap(), &Help::parse(help)).unwrap()
    }

    #[test]
    fn a_pasted_server_command_keeps_only_what_touches_logits() {
        let line = "$ GGML_CUDA_DISABLE_GRAPHS=1 HRX_MODE=fast ./bin/llama-server -m 'my model.gguf' \\\n  \
                    --host 0.0.0.0 --port 8080 -c 8192 --temp 0.7 -fa -n -1 -p '-x' --jinja -ot a=CPU > log -ot b=CPU 2>&1 | tee x";
        let ParsedSide { side, dropped, other_commands, .. } = parse(line, "");
        assert_eq!(other_commands, ["tee", "x"]);
        assert!(side.is_pasted());
        assert_eq!(dropped, ["--host", "--port", "--temp", "-n", "-p", "--jinja"]);
        assert_eq!(
            side.to_string(),
            "GGML_CUDA_DISABLE_GRAPHS=1 HRX_MODE=fast ./bin/llama-server -m 'my model.gguf' -c 8192 -fa on -ot a=CPU,b=CPU"
        );
    }

    #[test]
    fn the_help_says_how_many_values_a_flag_has() {
        let help = "--new TEXT   x\n--pair A B   y\n--bare       z\n-t, --threads N  t\n    (env: LLAMA_ARG_THREADS)\n";
        let parsed = parse("LLAMA_ARG_THREADS=3 llama-cli --new -ub --pair 1 -2 --bare --ubatch-size=4 --fork 1", help);
        assert_eq!(parsed.untested, [vec!["--new", "-ub"], vec!["--pair", "1", "-2"], vec!["--bare"]]);
        assert_eq!(parsed.side.to_string(), "llama-cli --fork 1 -ub 4 -t 3");
    }

    #[test]
    fn a_variable_may_turn_a_flag_off_and_is_dropped_if_it_is_a_secret() {
        let help = "--mmap, --no-mmap  x\n    (env: LLAMA_ARG_MMAP)\n";
        let parsed = parse("LLAMA_ARG_NO_MMAP=1 LLAMA_ARG_OTHER=1 MY_TOKEN=x MAX_TOKENS=2 llama-cli", help);
        assert_eq!(parsed.side.to_string(), "MAX_TOKENS=2 llama-cli --no-mmap");
        assert_eq!((parsed.dropped, parsed.untested), (vec!["MY_TOKEN".into()], vec![vec!["LLAMA_ARG_OTHER".into()]]));
    }

    #[test]
    fn a_benchmark_has_lists_and_gives_its_toggles_values() {
        let help = "  -mmp, --mmap <0|1>  \n  -nkvo, --no-kv-offload <0|1>\n  -d, --n-depth <n>\n";
        let parsed = parse("llama-bench -fa 0,1 -mmp 0 -nkvo 1 -t 2-8+2 -ts 1/3 -d 0,512 -ot 'a=CPU;b=CPU'", help);
        assert_eq!(parsed.side.to_string(), "llama-bench -t 8 -fa on --no-mmap -ts 1,3 -ot a=CPU,b=CPU -nkvo");
        assert_eq!(parsed.alternatives, [(Knob::FlashAttention, "off".into()), (Knob::Threads, "2".into())]);
    }

    #[test]
    fn flags_that_are_on_choose_routes() {
        let parsed = parse("llama-server -np 4 --cache-reuse 256 -ctxcp 0 --no-context-shift", "");
        assert_eq!((parsed.slots, parsed.dropped), (Some(4), vec!["--no-context-shift".into()]));
        assert!(parsed.routes["--cache-reuse"].contains(&Relation::Shift) && parsed.routes["-ctxcp"].is_empty());
        assert!(parsed.routes["-np"].contains(&Relation::Interleave));
    }

    #[test]
    fn an_unknown_flag_is_kept_with_its_values() {
        assert_eq!(parse("--lora x.gguf -t 2 --fork-flag", "").side.unknown, ["--lora", "x.gguf", "--fork-flag"]);
    }

    #[test]
    fn a_bad_value_names_the_flag_and_what_it_takes() {
        assert_eq!(Side::parse("-ub 0").unwrap_err(), "-ub takes a whole number from 1 to 1048576, not \"0\"");
        assert_eq!(Side::parse("-t").unwrap_err(), "-t needs a value");
        assert!(Side::parse("-lm banana").unwrap_err().starts_with("-lm takes one of auto, none, mmap"));
    }
}
