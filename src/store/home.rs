//! Keeps the home folder, and so the user's name, out of files that are meant to be shared.

use std::sync::LazyLock;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::sys::host;

/// The home folder as the environment spells it, then with its links resolved.
static HOMES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let spellings = host::home().into_iter().flat_map(|home| [Some(home.clone()), home.canonicalize().ok()]).flatten();
    let spellings = spellings.map(|home| home.to_string_lossy().trim_end_matches('/').to_owned());
    spellings.filter(|home| std::path::Path::new(home).is_absolute()).collect()
});

/// The text with `~` wherever a path in it starts with the home folder.
pub fn without_home(text: &str) -> String {
    HOMES.iter().fold(text.to_owned(), |text, home| shorten(&text, home))
}

pub fn with_home(text: &str) -> String {
    HOMES.first().map_or(text.to_owned(), |home| expand(text, home))
}

/// The pieces of a word between the places where it names the home folder, in full or as `~`.
pub fn around_home(word: &str) -> Vec<String> {
    expand(&without_home(word), "\0").split('\0').map(String::from).collect()
}

fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || "-_.~".contains(c)
}

fn shorten(text: &str, home: &str) -> String {
    replace_path_start(text, home, "~", |rest| !rest.starts_with(is_in_name) || rest == ".")
}

fn expand(text: &str, home: &str) -> String {
    replace_path_start(text, "~", home, |rest| {
        rest.is_empty() || rest.starts_with(['/', ':', std::path::MAIN_SEPARATOR])
    })
}

fn replace_path_start(text: &str, old: &str, new: &str, may_follow: impl Fn(&str) -> bool) -> String {
    let (mut result, mut copied) = (String::new(), 0);
    for (at, _) in text.match_indices(old) {
        // A path may follow a one-letter option directly, as in `-L/home/me`.
        let mut before = text[..at].chars().rev();
        let starts_path = match before.next() {
            Some('/') => false,
            Some(c) if is_in_name(c) => before.next() == Some('-') && before.next().is_none_or(char::is_whitespace),
            _ => true,
        };
        if starts_path && may_follow(&text[at + old.len()..]) {
            result.extend([&text[copied..at], new]);
            copied = at + old.len();
        }
    }
    result + &text[copied..]
}

/// A copy with every string in it rewritten, so that a field added later can't be forgotten.
pub fn rewritten<T: Serialize + DeserializeOwned>(data: &T, rewrite: fn(&str) -> String) -> Result<T> {
    fn visit(value: &mut Value, rewrite: fn(&str) -> String) {
        match value {
            Value::String(text) => *text = rewrite(text),
            Value::Array(items) => items.iter_mut().for_each(|item| visit(item, rewrite)),
            Value::Object(fields) => fields.values_mut().for_each(|field| visit(field, rewrite)),
            _ => {}
        }
    }
    let copy = serde_json::to_value(data).and_then(|mut value| {
        visit(&mut value, rewrite);
        serde_json::from_value(value)
    });
    copy.map_err(|cause| Error::Input(format!("a finding holds a value that JSON can't: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_home_folder_is_replaced_only_where_a_path_starts_with_it() {
        for (text, short) in [
            ("/home/me", "~"),
            ("failed to open '/home/me/m.gguf'", "failed to open '~/m.gguf'"),
            ("/home/me:/home/me/lib -L/home/me/x", "~:~/lib -L~/x"),
            ("/data/~/m.gguf /data/a-b~/c:/home/me/~", "/data/~/m.gguf /data/a-b~/c:~/~"),
            ("/home/meg/x /mnt/home/me/x a ~ b", "/home/meg/x /mnt/home/me/x a ~ b"),
        ] {
            assert_eq!(shorten(text, "/home/me"), short);
            assert_eq!(expand(short, "/home/me"), text);
        }
    }
}
