//! One architecture's metadata while it is being worked out from the loader's complaints.

use std::collections::{BTreeMap, BTreeSet};

use super::keys::{self, BASE, CONSEQUENCES, EXPERTS, OPTIONAL, RECURRENT, WHEN_MISSED, WHEN_READ};
use crate::model::{Blueprint, Shape, Variation, dimensions_in};

/// Which layers have what.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pattern {
    #[default]
    Alike,
    /// A layer without KV heads is a recurrent one.
    Alternating,
    /// Each layer has only one of a recurrence, attention and a feed-forward network.
    OnePartEach,
}

#[derive(Clone, Default)]
pub struct Draft {
    pub architecture: String,
    /// The keys that it reads and is given, without its prefix.
    read: BTreeMap<String, &'static str>,
    /// Those that it reads and can do without.
    optional: BTreeSet<&'static str>,
    /// How many of a key's values have been passed over.
    passed_over: BTreeMap<String, usize>,
    pub has_experts: bool,
    pub pattern: Pattern,
    pub loosened: Vec<(&'static str, &'static str)>,
    /// The user's values, and those of a real model for the keys that we have none for.
    pub given: BTreeMap<String, String>,
    pub examples: BTreeMap<String, String>,
}

impl Draft {
    pub fn new(architecture: &str) -> Draft {
        Draft { architecture: architecture.to_owned(), ..Draft::default() }
    }

    fn full_key(&self, key: &str) -> String {
        let is_global = ["xielu.", "tokenizer.", "general."].iter().any(|start| key.starts_with(start));
        if is_global { key.to_owned() } else { format!("{}.{key}", self.architecture) }
    }

    pub fn short_key<'a>(&self, key: &'a str) -> &'a str {
        key.strip_prefix(&self.architecture).and_then(|rest| rest.strip_prefix('.')).unwrap_or(key)
    }

    /// Each entry with all the values that it may take.
    fn entries(&self) -> BTreeMap<&str, &str> {
        let mut entries = BTreeMap::from_iter(BASE.iter().chain(EXPERTS.iter().filter(|_| self.has_experts)).copied());
        entries.extend(self.read.iter().map(|(key, values)| (key.as_str(), *values)));
        let consequences = CONSEQUENCES.iter().filter(|(key, _)| self.read.contains_key(*key));
        entries.extend(consequences.flat_map(|(_, entries)| entries.iter().copied()));
        let is_there = |(key, _): &(&str, &str)| entries.contains_key(key);
        entries.extend(Vec::from_iter(self.loosened.iter().copied().filter(is_there)));
        let examples = self.examples.iter().filter(|(key, _)| self.read.contains_key(*key) && !keys::is_known(key));
        entries.extend(examples.chain(&self.given).map(|(key, value)| (key.as_str(), value.as_str())));
        entries
    }

    fn chosen(&self) -> BTreeMap<&str, &str> {
        let choose = |(key, values): (&'_ str, &'_ str)| -> usize {
            self.passed_over.get(key).copied().unwrap_or(0).min(values.matches(" | ").count())
        };
        let entries = self.entries().into_iter();
        entries.filter_map(|(key, values)| Some((key, values.split(" | ").nth(choose((key, values)))?))).collect()
    }

    pub fn is(&self, (key, value): (&str, &str)) -> bool {
        self.chosen().get(key) == Some(&value)
    }

    /// With the words in capitals spelled out.
    fn spelled(chosen: &BTreeMap<&str, &str>, value: &str) -> String {
        let length = |key| chosen[key].trim_start_matches("u32:");
        let lengths =
            [("KEY_LENGTH", length("attention.key_length")), ("VALUE_LENGTH", length("attention.value_length"))];
        let words = ["WIDTH", "ROTATED", "HEADS", "HEAD_SIZE"].map(|word| (word, chosen[word]));
        lengths.into_iter().chain(words).fold(value.to_owned(), |value, (word, meaning)| value.replace(word, meaning))
    }

    /// Without tensors. `shape` has every dimension, and the blueprint gets those that it uses.
    pub fn blueprint(&self, shape: &Shape) -> Blueprint {
        let chosen = self.chosen();
        let setting = |(key, value): (&&str, &&str)| {
            let value = Draft::spelled(&chosen, value);
            let value = match (self.pattern, *key, value.strip_prefix("u32:")) {
                (Pattern::Alternating, "attention.head_count_kv", Some(heads)) => format!("u32[layers]:0,{heads}"),
                (Pattern::OnePartEach, "attention.head_count_kv", Some(heads)) => format!("u32[layers]:0,{heads},0"),
                (Pattern::OnePartEach, "feed_forward_length", Some(hidden)) => format!("u32[layers]:0,0,{hidden}"),
                _ => value,
            };
            (self.full_key(key), value)
        };
        let settings =
            BTreeMap::from_iter(chosen.iter().filter(|(key, _)| !key.starts_with(char::is_uppercase)).map(setting));
        let used = settings.values().map(String::as_str).chain(["vocabulary"]).flat_map(dimensions_in);
        let shape = used.filter_map(|dimension| Some((dimension, *shape.get(&dimension)?))).collect();
        Blueprint { architecture: self.architecture.clone(), shape, settings, ..Blueprint::default() }
    }

    /// The optional keys that it reads, by the names of their options.
    pub fn variations(&self) -> BTreeMap<String, Variation> {
        let chosen = self.chosen();
        let optional =
            OPTIONAL.iter().copied().filter(|(key, ..)| self.optional.contains(key) && !chosen.contains_key(key));
        let groups =
            keys::EXPERT_GROUPS.iter().filter(|_| self.has_experts && chosen.contains_key("expert_gating_func"));
        let mut variations = BTreeMap::<String, Variation>::new();
        for (key, value, option) in optional.chain(groups.map(|(key, value)| (*key, *value, "expert_groups"))) {
            variations
                .entry(option.into())
                .or_default()
                .settings
                .insert(self.full_key(key), Draft::spelled(&chosen, value));
        }
        variations
    }

    /// The settings that change if RoPE covers only half of each head, where it now covers the whole.
    pub fn half_rotated(&self) -> Option<BTreeMap<String, String>> {
        let mut half = self.clone();
        half.loosened.push(("ROTATED", "HEAD_SIZE/2"));
        let [whole, mut half] = [self, &half].map(|draft| draft.blueprint(&Shape::new()).settings);
        half.retain(|key, value| whole.get(key) != Some(value));
        self.is(("ROTATED", "HEAD_SIZE")).then_some(half)
    }

    /// The keys that it may or may not read.
    pub fn untried_keys(&self) -> Vec<String> {
        let entries = self.entries();
        let keys = WHEN_READ.iter().map(|(key, _)| *key).chain(OPTIONAL.iter().map(|(key, ..)| *key));
        keys.filter(|key| !entries.contains_key(key) && !self.optional.contains(key))
            .map(|key| self.full_key(key))
            .collect()
    }

    /// Takes in the loader's complaint about a key. Says whether that changed anything.
    pub fn heed(&mut self, complaint: &str) -> bool {
        let words = complaint.split(|c: char| c.is_whitespace() || ":;,'".contains(c));
        let Some(key) = words.into_iter().find_map(|word| self.key_named(word)) else { return false };
        let listed = |list: &[(&str, &'static str)]| list.iter().find(|(it, _)| *it == key).map(|(_, values)| *values);
        let optional = OPTIONAL.iter().find(|(it, ..)| *it == key);
        if self.entries().contains_key(key.as_str()) {
            return self.passing_over(&key).map(|next| *self = next).is_some();
        }
        if optional.is_none_or(|(key, ..)| !self.optional.insert(key)) {
            let known = listed(WHEN_READ).or(listed(WHEN_MISSED)).or(optional.map(|(_, value, _)| *value));
            let of_another = || CONSEQUENCES.iter().find_map(|(_, entries)| listed(entries));
            let values = known.or_else(of_another).or(listed(EXPERTS)).unwrap_or(keys::guess(&key));
            self.read.insert(key, values);
        }
        true
    }

    /// A complaint may give only the last part of a key that is no list where it should be one.
    fn key_named(&self, word: &str) -> Option<String> {
        let by_last_part =
            || self.untried_keys().into_iter().find(|key| word.contains('_') && key.ends_with(&format!(".{word}")));
        let is_key = word.contains('.') && self.full_key(self.short_key(word)) == word && !word.ends_with(".cpp");
        is_key.then(|| word.to_owned()).or_else(by_last_part).map(|key| self.short_key(&key).to_owned())
    }

    fn passing_over(&self, key: &str) -> Option<Draft> {
        let next = self.passed_over.get(key).map_or(1, |count| count + 1);
        let mut draft = self.clone();
        draft.passed_over.insert(key.to_owned(), next);
        self.entries().get(key)?.split(" | ").nth(next).map(|_| draft)
    }

    /// Those that it may have, going by the keys that it has read so far.
    pub fn patterns(&self) -> &'static [Pattern] {
        let reads = |key: &str| self.read.contains_key(key);
        match RECURRENT.into_iter().any(reads) && !reads("full_attention_interval") {
            true => &[Pattern::Alternating, Pattern::OnePartEach, Pattern::Alike],
            false => &[Pattern::Alike],
        }
    }

    /// Itself with each pattern of layers, with experts and without, the likeliest first.
    pub fn structures(&self) -> Vec<Draft> {
        let (patterns, likely) = (self.patterns(), self.read.keys().any(|key| key.starts_with("expert")));
        let with =
            |has_experts| patterns.iter().map(move |pattern| Draft { has_experts, pattern: *pattern, ..self.clone() });
        with(likely).chain(with(!likely)).collect()
    }

    /// Itself with one key at another of its values, or with one that seemed optional.
    pub fn alternatives(&self) -> Vec<Draft> {
        let later = |key| std::iter::successors(self.passing_over(key), move |draft| draft.passing_over(key));
        let with_optional = |(key, value, _): &(&str, &'static str, &str)| {
            let mut draft = self.clone();
            (self.optional.contains(key) && draft.read.insert(key.to_string(), value).is_none()).then_some(draft)
        };
        self.entries().into_keys().flat_map(later).chain(OPTIONAL.iter().filter_map(with_optional)).collect()
    }

    /// The keys that it needs, and that nobody has given a value for.
    pub fn guessed_keys(&self) -> Vec<String> {
        let is_given = |key: &String| self.given.contains_key(key) || self.examples.contains_key(key);
        self.read.keys().filter(|key| !keys::is_known(key) && !is_given(key)).map(|key| self.full_key(key)).collect()
    }
}
