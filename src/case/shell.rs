//! A command as it was copied from a terminal or a bug report, to its words.

use std::sync::LazyLock;

use regex::{Captures, Regex};

static PROMPT: LazyLock<Regex> = LazyLock::new(|| {
    let prompts = [
        r"[$%>❯➜]\s+",
        r#"\[?[\w.-]+@[\w.-]+[: ]?[^\s'"]*\s?[$#%]\s+"#,
        r#"(?:PS )?[A-Za-z]:\\[^>\n'"]*>\s*"#,
        "ExecStart=",
        r#"PS /[^>\n'"]*>\s*"#,
        r"#\s+(?<root_command>\S*llama-)",
    ];
    Regex::new(&format!(r"^(?:\([\w.-]+\) )?(?:{})", prompts.join("|"))).expect("a valid pattern")
});

/// Signs of cmd.exe or PowerShell, where a backslash is part of a path.
static WINDOWS: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?i)(?:^|[\s"])(?:[a-z]:|\.\.?)\\[\w ]|\.exe\b|[\^`][ \t]*\r?\n"#).expect("a valid pattern")
});

/// Quoted text is matched too, so that nothing inside it is taken for anything else.
static PIECE: LazyLock<Regex> = LazyLock::new(|| {
    let pieces = [
        r"'[^']*'",
        r#""(?s:\\.|[^"\\])*""#,
        r"“(?<curly>[^”]*)”",
        r"(?<cut_off>\\[ \t]*\r?\n[ \t]*#[^\n]*\n\s*-)",
        // A line's end, with the prompt that the terminal put before the next; a comment; an odd space.
        r"(?<blank>[\\^`][ \t]*(?:\r?\n(?:>>? |More\? |#[^\n]*)?|$)|\s[\\^`][ \t]|`#[^`]*`|(?:^|\s)#[^\n]*|[\r\u{a0}])",
        r"(?<semicolon>;)(?:\s|$)",
        r#"\\['"]"#,
        r"(?<escape>\\[^\s]?)",
    ];
    Regex::new(&pieces.join("|")).expect("a valid pattern")
});

pub fn split(line: &str) -> Result<Vec<String>, String> {
    let is_windows = WINDOWS.is_match(line);
    let line = PROMPT.replace(line.trim_start_matches('\u{feff}').trim_start(), "$root_command");
    if PIECE.captures_iter(&line).any(|piece| piece.name("cut_off").is_some()) {
        return Err(
            "a line is commented out, and a shell ends the command there. Remove that line, or all from it on".into()
        );
    }
    let posix = PIECE.replace_all(&line, |piece: &Captures| match piece.name("curly") {
        Some(text) => quote(text.as_str()),
        None if piece.name("blank").is_some() => " ".into(),
        None if piece.name("semicolon").is_some() => " ; ".into(),
        None if piece.name("escape").is_some() && is_windows => piece[0].replace('\\', r"\\"),
        None => piece[0].into(),
    });
    shlex::split(&posix).ok_or_else(|| "a quote is left open".to_owned())
}

pub fn ends_command(word: &str) -> bool {
    ["|", "|&", "||", "&", "&&", ";"].contains(&word)
}

/// Whether the word is the shell's own: a redirection, or the end of a command.
pub fn is_operator(word: &str) -> bool {
    ends_command(word) || word == "<" || word.trim_start_matches(['1', '2', '&', '*']).starts_with('>')
}

/// A word as a shell must see it.
pub fn quote(word: &str) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "_-+=:,./@%".contains(c);
    // A word that ends in `%` could pass for a prompt.
    if !word.is_empty() && word.chars().all(plain) && !word.ends_with('%') {
        return word.to_owned();
    }
    // Line breaks go between double quotes, so that no backslash before one reads as a continuation.
    format!("'{}'", word.replace('\0', "").replace('\'', r"'\''").replace('\n', "'\"\n\"'"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_has_the_same_words_however_it_was_copied() {
        for line in [
            "$ ./llama-cli -m 'a b.gguf' -t 2",
            "(base) user@box:~/llama.cpp$ ./llama-cli -m a\\ b.gguf -t 2\n",
            "[user@box build]$ ./llama-cli -m “a b.gguf” -t\u{a0}2",
            "user@box ~ % ./llama-cli \\ \r\n  -m \"a b.gguf\" \\\r\n  -t 2 \\",
            "# ./llama-cli -m 'a b.gguf' \\ -t 2",
            "# it's slow\n./llama-cli \\\n  -m 'a b.gguf' `# the model` \\\n  -t 2 \\\n# -t 4",
            "ExecStart=./llama-cli -m 'a b.gguf' -t 2 # or 4",
            "C:\\llama>./llama-cli ^\r\n -m \"a b.gguf\" ^\r\n -t 2",
            "PS C:\\My Files> ./llama-cli `\n>> -m \"a b.gguf\" ` -t 2",
        ] {
            assert_eq!(split(line).unwrap(), ["./llama-cli", "-m", "a b.gguf", "-t", "2"], "{line}");
        }
    }

    #[test]
    fn a_backslash_stays_in_a_windows_command() {
        let words = split(r#".\llama-cli.exe -m C:\models\a.gguf -ot blk\.1=CPU -j "{\"a\":1}""#).unwrap();
        assert_eq!(words, [r".\llama-cli.exe", "-m", r"C:\models\a.gguf", "-ot", r"blk\.1=CPU", "-j", r#"{"a":1}"#]);
        assert_eq!(split(r"-ot blk\.1=CPU").unwrap(), ["-ot", "blk.1=CPU"]);
    }

    #[test]
    fn flags_that_a_comment_cuts_off_are_neither_taken_nor_lost_in_silence() {
        assert!(split("llama-cli \\\n#-fa on \\\n  -t 2").unwrap_err().contains("commented out"));
    }

    #[test]
    fn quoted_text_is_left_alone() {
        assert_eq!(split("-p 'a # b; ^\n“c”'").unwrap(), ["-p", "a # b; ^\n“c”"]);
    }
}
