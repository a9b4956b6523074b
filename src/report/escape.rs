//! Keeps text from a case as text in Markdown, shell and C. The templates escape HTML themselves.

use minijinja::Environment;
use serde::Serialize;
use serde_json::Value;

use crate::case::quote;
use crate::store::{around_home, without_home};

const C_LINE_WIDTH: usize = 108;

pub fn add_filters(templates: &mut Environment) {
    templates.add_filter("markdown", markdown);
    templates.add_filter("code", code);
    templates.add_filter("fenced", fenced);
    templates.add_filter("shell", shell);
    templates.add_filter("url", url);
    templates.add_filter("grouped", grouped);
}

/// Every string in `context`, made [`readable`].
pub fn for_readers(context: impl Serialize) -> Value {
    fn clean(value: &mut Value) {
        match value {
            Value::String(text) => *text = readable(text),
            Value::Array(items) => items.iter_mut().for_each(clean),
            Value::Object(fields) => fields.values_mut().for_each(clean),
            _ => {}
        }
    }
    let mut value = serde_json::to_value(context).unwrap_or_default();
    clean(&mut value);
    value
}

/// Without home paths, and with a visible stand-in for each character that would act instead of showing.
pub fn readable(text: &str) -> String {
    let visible = |c: char| match c {
        '\n' | '\t' => c,
        '\0'..='\x1f' => char::from_u32(0x2400 + c as u32).unwrap_or(c),
        '\x7f'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => char::REPLACEMENT_CHARACTER,
        _ => c,
    };
    without_home(text).chars().map(visible).collect()
}

/// One shell word, in which the home folder is that of whoever runs it.
pub fn shell(word: &str) -> String {
    let pieces = around_home(&word.replace('\0', ""));
    let quoted = |piece: &String| if piece.is_empty() && pieces.len() > 1 { String::new() } else { quote(piece) };
    pieces.iter().map(quoted).collect::<Vec<_>>().join("\"$HOME\"")
}

/// A C string literal of any bytes, in lines.
pub fn c_string(bytes: &[u8]) -> String {
    let mut lines = vec![String::new()];
    let mut previous = 0;
    for &byte in bytes {
        if lines.last().is_some_and(|line| line.len() >= C_LINE_WIDTH) {
            lines.push(String::new());
        }
        let escaped = match byte {
            b'\n' => "\\n".into(),
            b'"' | b'\\' => format!("\\{}", byte as char),
            // Two question marks would start a trigraph.
            b'?' if previous == b'?' => "\\?".into(),
            b' '..=b'~' => (byte as char).to_string(),
            _ => format!("\\{byte:03o}"),
        };
        lines.last_mut().into_iter().for_each(|line| line.push_str(&escaped));
        previous = byte;
    }
    format!("\"{}\"", lines.join("\"\n    \""))
}

/// One line of Markdown that shows as it is.
fn markdown(text: &str) -> String {
    let escaped = |c: char| match c {
        '\n' => " ".into(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '~' | '$' | '#' | '@' => format!("\\{c}"),
        _ => c.to_string(),
    };
    text.chars().map(escaped).collect()
}

/// More backticks than any run of them in the text.
fn fence(text: &str, at_least: usize) -> String {
    "`".repeat(text.split(|c| c != '`').map(|run| run.len() + 1).fold(at_least, usize::max))
}

/// Inline code for a table's cell, where a bare `|` would end the cell.
fn code(text: &str) -> String {
    let (fence, space) = (fence(text, 1), if text.contains('`') { " " } else { "" });
    format!("{fence}{space}{}{space}{fence}", text.replace('\n', " ").replace('|', "\\|"))
}

fn fenced(text: &str, language: &str) -> String {
    let fence = fence(text, 3);
    format!("{fence}{language}\n{}\n{fence}", text.trim_end_matches('\n'))
}

/// A relative path as a link.
fn url(path: &str) -> String {
    let encoded = |byte: u8| match byte {
        b'-' | b'_' | b'.' | b'/' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => (byte as char).to_string(),
        _ => format!("%{byte:02X}"),
    };
    format!("./{}", path.bytes().map(encoded).collect::<String>())
}

/// With commas between the thousands.
pub fn grouped(number: u64) -> String {
    if number < 1000 { number.to_string() } else { format!("{},{:03}", grouped(number / 1000), number % 1000) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_c_string_holds_no_trigraph_and_no_escape_that_runs_on() {
        assert_eq!(c_string(b"??/\"\\\x001\n\xff"), "\"?\\?/\\\"\\\\\\0001\\n\\377\"");
    }

    #[test]
    fn backticks_and_bars_cannot_end_a_fence_or_a_cell() {
        assert_eq!(fenced("a\n```\nb\n", "text"), "````text\na\n```\nb\n````");
        assert_eq!(code("`a|b"), "`` `a\\|b ``");
        assert_eq!(markdown("<b>@x|\n#1"), "\\<b\\>\\@x\\| \\#1");
    }

    #[test]
    fn a_recorded_home_path_follows_whoever_runs_the_script() {
        assert_eq!(shell("~/my models/$(x).gguf"), "\"$HOME\"'/my models/$(x).gguf'");
    }

    #[test]
    fn control_characters_become_visible() {
        assert_eq!(readable("a\0\x1b\r\n\u{202e}"), "a␀␛␍\n\u{fffd}");
    }
}
