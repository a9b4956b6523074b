//! Makes texts from a corpus, a vocabulary and noise. From UTF-8 it makes UTF-8, which is what llama.cpp is promised.

use std::ops::RangeInclusive;

use rand::Rng;
use rand::seq::{IndexedRandom, SliceRandom};

use super::numbers::spread;
use crate::case::Text;

macro_rules! seeds {
    ($($name:literal)*) => { &[$(include_str!(concat!("../../corpora/seeds/", $name, ".txt"))),*] };
}

pub const SEEDS: &[&str] =
    seeds!("prose" "dialogue" "code" "markup" "numbers" "scripts" "emoji" "whitespace" "special-tokens" "repetition");

const MAX_HUGE_BYTES: u32 = 1 << 20;
/// Exhausts an 8 MiB stack at 256 bytes a character, and keeps a text of all classes to a quarter of a megabyte.
const SURVEY_RUN_BYTES: usize = 32 << 10;
const VARIED_FRAGMENTS: usize = 96;

const ALPHABETS: &[RangeInclusive<char>] = &[
    'a'..='z',
    'A'..='Z',
    '0'..='9',
    '!'..='/',
    ' '..='~',
    '\t'..='\r',
    '\0'..='\x1f',
    '\u{a0}'..='\u{24f}',
    '\u{300}'..='\u{36f}',
    '\u{391}'..='\u{4ff}',
    '\u{5d0}'..='\u{6ff}',
    '\u{900}'..='\u{e7f}',
    '\u{2000}'..='\u{206f}',
    '\u{3041}'..='\u{30ff}',
    '\u{4e00}'..='\u{9fff}',
    '\u{ac00}'..='\u{d7a3}',
    '\u{1f300}'..='\u{1faff}',
    '\0'..=char::MAX,
];

/// The classes of character that pre-tokenizers' patterns repeat over.
const RUN_CLASSES: &[&[&str]] = &[
    &["a", "a", "ab"],
    &["Z"],
    &["7"],
    &[" ", "\t"],
    &["\n", "\r\n"],
    &["!", "-"],
    &["é", "я", "語"],
    &["😀", "\u{301}", " a"],
];

const LOOKALIKES: &[&str] = &[
    "<s>",
    "</s>",
    "<unk>",
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|eot_id|>",
    "[INST]",
    "<bos>",
    "<0x0A>",
    "<start_of_turn>",
    "<think>",
    "<|",
    "|>",
    "\u{2581}",
    "\u{120}",
    "\u{feff}",
    "\\n",
];

pub struct Texts {
    corpus: Vec<Text>,
}

impl Texts {
    pub fn new(corpus: Vec<Text>) -> Texts {
        Texts { corpus: corpus.into_iter().filter(|text| !text.is_empty()).collect() }
    }

    /// A text of at least `bytes` bytes.
    pub fn compose(&self, bytes: usize, vocabulary: &[Vec<u8>], random: &mut impl Rng) -> Text {
        // Some texts are all of one kind, since a mixture dilutes each.
        let only_kind = random.random_bool(0.5).then(|| random.random_range(0..16));
        let mut text = Vec::with_capacity(bytes + 16);
        while text.len() < bytes {
            let left = (bytes - text.len()) as u32;
            let length = if only_kind.is_some() { left } else { spread(left / 16, left, random) };
            let kind = only_kind.unwrap_or_else(|| random.random_range(0..16));
            text.extend(self.fragment(kind, length as usize, vocabulary, random));
        }
        text.into()
    }

    /// Splices, repeats, deletes or inserts.
    pub fn mutate(&self, text: &Text, vocabulary: &[Vec<u8>], random: &mut impl Rng) -> Text {
        let start = random.random_range(0..=text.len() as u32) as usize;
        let length = spread(1, text.len() as u32, random) as usize;
        let (before, middle, after) =
            (text.between(0, start), text.between(start, start + length), text.between(start + length, text.len()));
        let kind = random.random_range(0..16);
        let new = match random.random_range(0..4u32) {
            0 => self.fragment(kind, length, vocabulary, random),
            1 => middle.repeat(random.random_range(2..5u32) as usize),
            2 => Vec::new(),
            _ => [&self.fragment(kind, length, vocabulary, random), middle].concat(),
        };
        [before, &new, after].concat().into()
    }

    /// A long run of every class of character, in any order. Runs are what drives a tokenizer's patterns deep.
    pub fn runs_of_every_class(start: &Text, random: &mut impl Rng) -> Text {
        let mut units: Vec<&str> = RUN_CLASSES.iter().filter_map(|class| class.choose(random).copied()).collect();
        units.shuffle(random);
        let runs = units.iter().flat_map(|unit| unit.repeat(SURVEY_RUN_BYTES / unit.len()).into_bytes());
        start.iter().copied().chain(runs).collect::<Vec<u8>>().into()
    }

    /// A little of everything, in about 12 kB: each kind of fragment, and short runs of each class beside each other.
    pub fn of_every_kind(&self, start: &Text, vocabulary: &[Vec<u8>], random: &mut impl Rng) -> Text {
        let mut text = start.to_vec();
        for kind in (0..=LOOKALIKE).cycle().take(VARIED_FRAGMENTS) {
            text.extend(self.fragment(kind, spread(1, 512, random) as usize, vocabulary, random));
            let unit = RUN_CLASSES.choose(random).and_then(|class| class.choose(random)).unwrap_or(&" ");
            text.extend(unit.repeat(spread(1, 40, random) as usize).bytes());
        }
        text.into()
    }

    /// Up to 1 MB, mostly of a few very long runs.
    pub fn huge(&self, start: &Text, vocabulary: &[Vec<u8>], random: &mut impl Rng) -> Text {
        let bytes = spread(16 << 10, 256 << 10, random) << (2 * u32::from(random.random_ratio(1, 10)));
        let parts = random.random_range(1..=3);
        let mut text = start.to_vec();
        for _ in 0..parts {
            let kind = if random.random_ratio(3, 4) { RUN } else { random.random_range(0..16) };
            text.extend(self.fragment(kind, (bytes / parts) as usize, vocabulary, random));
        }
        Text::from(text).between(0, MAX_HUGE_BYTES as usize - 4).into()
    }

    /// At least `bytes` bytes of one kind of text, and at most a few more.
    fn fragment(&self, kind: u32, bytes: usize, vocabulary: &[Vec<u8>], random: &mut impl Rng) -> Vec<u8> {
        let alphabet = ALPHABETS.choose(random).cloned().unwrap_or('a'..='z');
        let unit = match random.random_ratio(4, 5) {
            true => RUN_CLASSES
                .choose(random)
                .and_then(|class| class.choose(random))
                .map_or(String::new(), |unit| unit.to_string()),
            false => random.random_range(alphabet.clone()).to_string(),
        };
        // Vocabularies are in order of frequency, so their far end is rare.
        let pieces = &vocabulary[if random.random_bool(0.5) { vocabulary.len() / 4 * 3 } else { 0 }..];
        let mut text = Vec::with_capacity(bytes + 16);
        while text.len() < bytes {
            let left = bytes - text.len();
            match (kind, self.corpus.choose(random), pieces.choose(random)) {
                (0..6, Some(source), _) => {
                    let start = random.random_range(0..source.len() as u32) as usize * usize::from(kind > 0);
                    text.extend(source.between(start, start + left));
                }
                (6..10, _, Some(piece)) if !piece.is_empty() && std::str::from_utf8(piece).is_ok() => {
                    text.extend(piece)
                }
                (RUN, ..) => text.extend(unit.repeat(left.div_ceil(unit.len())).bytes()),
                (LOOKALIKE, ..) => text.extend(LOOKALIKES.choose(random).unwrap_or(&" ").bytes()),
                _ => text.extend(random.random_range(alphabet.clone()).encode_utf8(&mut [0; 4]).bytes()),
            }
        }
        text
    }
}

/// Kinds of fragment: below 6 from the corpus, below 10 from the vocabulary, then noise, and these two.
const RUN: u32 = 14;
const LOOKALIKE: u32 = 15;

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    #[test]
    fn texts_draw_on_the_corpus_the_vocabulary_runs_and_lookalikes() {
        let random = &mut crate::generate::Random::seed_from_u64(1);
        let texts = Texts::new(vec!["from the corpus".into()]);
        let vocabulary = [&b"common"[..], b"\xff", b"", b"rare!"].map(Vec::from);
        let mut all = String::new();
        for _ in 0..200 {
            let text = texts.compose(100, &vocabulary, random);
            assert!((100..140).contains(&text.len()));
            all += std::str::from_utf8(&texts.mutate(&text, &vocabulary, random)).unwrap();
        }
        for part in ["the corpus", "common", "rare!rare!", "aaaaaaaaaaaaaaaaaaaa", "<|im_end|>"] {
            assert!(all.contains(part), "{part}");
        }
    }

    #[test]
    fn one_text_holds_a_long_run_of_every_class() {
        let text = Texts::runs_of_every_class(&"start".into(), &mut crate::generate::Random::seed_from_u64(1));
        let text = std::str::from_utf8(&text).unwrap();
        for class in RUN_CLASSES {
            assert!(class.iter().any(|unit| text.contains(&unit.repeat(SURVEY_RUN_BYTES / unit.len()))), "{class:?}");
        }
    }
}
