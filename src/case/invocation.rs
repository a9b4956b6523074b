//! The start of a side: its variables, whatever launches the program, and the build.

use std::collections::BTreeMap;

use super::shell;

/// Programs that generate text or time it. Their `-c` and `-b` are upper bounds.
const PASTED_PROGRAMS: &[&str] = &[
    "llama-server",
    "llama-cli",
    "llama-completion",
    "llama-run",
    "llama-mtmd-cli",
    "llama-simple-chat",
    "llama-bench",
    "llama-batched-bench",
];
/// The subcommands of `llama`, each with the program that it stands for.
const SUBCOMMANDS: &[(&str, &str)] = &[
    ("serve", "llama-server"),
    ("server", "llama-server"),
    ("cli", "llama-cli"),
    ("client", "llama-cli"),
    ("completion", "llama-completion"),
    ("complete", "llama-completion"),
    ("bench", "llama-bench"),
    ("batched-bench", "llama-batched-bench"),
    ("perplexity", "llama-perplexity"),
];
/// These have flags of their own, among which a program's name is no flag's value.
const LAUNCHERS: &[&str] = &["env", "sudo", "time", "nice", "numactl", "taskset", "stdbuf", "timeout", "gdb", "lldb"];
/// What these run is not the program of that name on this machine.
const ELSEWHERE: &[&str] = &["docker", "podman", "ssh", "adb", "wsl"];

#[derive(Clone, Debug, Default)]
pub struct Invocation {
    pub variables: BTreeMap<String, String>,
    /// Words before the program that are neither variables nor a `cd`.
    pub launchers: Vec<String>,
    /// Where a `cd` led.
    pub folder: Option<String>,
    pub build: Option<String>,
    pub flags: Vec<String>,
}

fn file_name(word: &str) -> &str {
    word.rsplit(['/', '\\']).next().unwrap_or(word).trim_end_matches(".exe")
}

/// A side keeps `llama` and its subcommand together, as one word.
pub fn split_subcommand(build: &str) -> (&str, Option<&'static str>) {
    let split = build.rsplit_once(' ').filter(|(program, _)| file_name(program) == "llama");
    let known =
        split.and_then(|(program, last)| Some((program, SUBCOMMANDS.iter().find(|(name, _)| *name == last)?.0)));
    known.map_or((build, None), |(program, subcommand)| (program, Some(subcommand)))
}

/// For a subcommand of `llama`, the program that it stands for.
pub fn program_name(word: &str) -> &str {
    let subcommand = split_subcommand(word).1;
    SUBCOMMANDS.iter().find(|(name, _)| Some(*name) == subcommand).map_or(file_name(word), |(_, program)| program)
}

pub fn is_pasted_program(word: &str) -> bool {
    PASTED_PROGRAMS.contains(&program_name(word))
}

pub fn is_variable_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn assignment(word: &str) -> Option<(String, String)> {
    let word = word.strip_prefix("$env:").or(word.strip_prefix("$Env:")).unwrap_or(word);
    let (name, value) = word.split_once('=').filter(|(name, _)| is_variable_name(name))?;
    Some((name.into(), value.into()))
}

/// Whether the word only introduces a variable, or sets one.
fn sets_variable(words: &[String], index: usize) -> bool {
    let assigns = |index: usize| words.get(index).is_some_and(|word| assignment(word).is_some());
    assigns(index) || (["env", "export", "set"].contains(&words[index].as_str()) && assigns(index + 1))
}

impl Invocation {
    pub fn read(mut words: Vec<String>) -> Result<Invocation, String> {
        if words.iter().any(|word| word.contains('\0')) {
            return Err("a side can't hold a NUL byte".into());
        }
        if let Some(at) = words.windows(2).position(|pair| split_subcommand(&pair.join(" ")).1.is_some()) {
            words.splice(at..at + 2, [words[at..at + 2].join(" ")]);
        }
        let is_lead = |index: &usize| !sets_variable(&words, *index) && !shell::is_operator(&words[*index]);
        let lead = (0..words.len()).find(is_lead).unwrap_or(words.len());
        let start = lead + program_among(&words[lead..])?.unwrap_or(0);
        let mut rest = words.split_off(start).into_iter().peekable();
        let mut invocation = Invocation::default();
        for (index, word) in words.iter().enumerate() {
            match assignment(word).filter(|_| sets_variable(&words, index)) {
                Some((name, value)) => drop(invocation.variables.insert(name, value)),
                None if index > 0 && words[index - 1] == "cd" => invocation.folder = Some(invocation.path(word)),
                None if word == "cd" || sets_variable(&words, index) || shell::is_operator(word) => {}
                None => invocation.launchers.push(word.clone()),
            }
        }
        let build = rest.next_if(|word| !word.starts_with('-'));
        invocation.build = build.map(|build| if build.contains('/') { invocation.path(&build) } else { build });
        invocation.flags = rest.collect();
        Ok(invocation)
    }

    /// A path of the command, as seen from where the command starts.
    pub fn path(&self, typed: &str) -> String {
        match &self.folder {
            Some(folder) if !typed.starts_with(['/', '~']) => format!("{folder}/{typed}"),
            _ => typed.to_owned(),
        }
    }

    /// The program, where this is a server, chat or benchmark command.
    pub fn pasted_program(&self) -> Option<&str> {
        self.build.as_deref().filter(|build| is_pasted_program(build))
    }
}

/// Where a llama.cpp program stands behind other words.
fn program_among(words: &[String]) -> Result<Option<usize>, String> {
    let is_program = |word: &String| is_pasted_program(word) || program_name(word) == "llama-perplexity";
    let has_flags = |pair: &[String]| is_program(&pair[0]) && pair[1].starts_with('-');
    let program = words.windows(2).position(has_flags).or(words.iter().position(is_program));
    let before = &words[..program.unwrap_or(words.len())];
    let commands = || before.iter().take_while(|word| !word.starts_with('-')).map(|word| file_name(word));
    let is_command = before.get(1).is_some_and(|second| !second.starts_with('-'));
    if let Some(elsewhere) = commands().find(|name| is_command && ELSEWHERE.contains(name)) {
        return Err(format!(
            "a side can't reach a llama.cpp through {elsewhere}. Give that command to --runner-a, and start the side \
             with the path of llama-server there; or run pplfuzz there"
        ));
    }
    let may_launch = commands().count() == before.len() || commands().any(|name| LAUNCHERS.contains(&name));
    let follows_operator = before.iter().any(|word| shell::is_operator(word));
    Ok(program.filter(|_| may_launch || follows_operator))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<Invocation, String> {
        Invocation::read(shell::split(line).unwrap())
    }

    #[test]
    fn variables_and_the_program_are_found_behind_what_launches_it() {
        for line in [
            "env A=1 bin/llama-cli -t 2",
            "export A=1; bin/llama-cli -t 2",
            "set A=1\r\nbin/llama-cli -t 2",
            "$env:A=\"1\"; & bin/llama-cli -t 2",
            "sudo A=1 numactl --interleave=all taskset -c 0-7 bin/llama-cli -t 2",
            "pkill llama-server; A=1 bin/llama-cli -t 2",
            "source setvars.sh && A=1 bin/llama-cli -t 2",
        ] {
            let Invocation { variables, build, flags, .. } = read(line).unwrap();
            assert_eq!(Vec::from_iter(variables), [("A".into(), "1".into())], "{line}");
            assert_eq!((build.unwrap().as_str(), flags.join(" ").as_str()), ("bin/llama-cli", "-t 2"), "{line}");
        }
    }

    #[test]
    fn a_build_is_not_taken_for_a_launcher() {
        for (line, build) in [("env -t 2", "env"), ("out -a llama-server", "out"), ("docker -t 2", "docker")] {
            assert_eq!(read(line).unwrap().build.as_deref(), Some(build));
        }
    }

    #[test]
    fn a_subcommand_of_llama_is_the_program_that_it_stands_for() {
        let Invocation { build, flags, .. } = read("sudo A=1 ./bin/llama serve -t 2").unwrap();
        assert_eq!((build.as_deref(), flags.len()), (Some("./bin/llama serve"), 2));
        assert_eq!(
            ["./llama serve", r"C:\x\llama.exe bench", "llama"].map(program_name),
            ["llama-server", "llama-bench", "llama"]
        );
    }

    #[test]
    fn paths_follow_a_cd() {
        assert_eq!(read("cd out && ./llama-cli").unwrap().build.unwrap(), "out/./llama-cli");
    }

    #[test]
    fn a_program_in_a_container_is_not_taken_for_the_one_here() {
        assert!(read("sudo docker run --rm image llama-server -t 2").unwrap_err().contains("through docker"));
    }
}
