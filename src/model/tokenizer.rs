//! The small vocabulary of generated models: all 256 bytes, a few English merges and four control tokens.
//!
//! Larger vocabularies only add unused tokens, so a text keeps its tokens while its model shrinks.

use std::sync::LazyLock;

use super::{Header, Value};

/// Stands for llama.cpp's SentencePiece tokenizer, which has no pre-tokenizer.
pub const SENTENCEPIECE: &str = "sentencepiece";

/// The plainest comes first. Names that only recent builds know are left out, since older ones refuse the model.
pub const PRE_TOKENIZERS: &[&str] = &[
    "gpt-2",
    "llama-bpe",
    "qwen2",
    SENTENCEPIECE,
    "default",
    "deepseek-llm",
    "deepseek-coder",
    "deepseek-v3",
    "falcon",
    "starcoder",
    "tekken",
    "gpt-4o",
    "glm4",
    "bloom",
];

/// Kinds of tokenizer, by their `tokenizer.ggml.model`, that have no pre-tokenizer.
pub const OTHER_KINDS: &[&str] = &["gemma4", "t5", "rwkv", "plamo2", "plamo3", "bert"];

/// Each other pre-tokenizer with patterns or code of its own.
#[rustfmt::skip]
pub const OTHER_PRE_TOKENIZERS: &[&str] = &[
    "qwen35", "kimi-k2", "minimax-m2", "hunyuan", "hunyuan-dense", "hy_v4", "grok-2", "afmoe", "bailingmoe", "seed-coder",
    "command-r", "smollm", "olmo", "dbrx", "mpt", "refact", "stablelm2", "smaug-bpe", "poro-chat", "chatglm-bpe", "viking",
    "jais", "jais-2", "codeshell", "gpt3-finnish", "exaone", "exaone-moe", "chameleon", "minerva-7b", "superbpe", "trillion",
    "granite-docling", "granite-embed-multi-97m", "tiny_aya", "youtu", "joyai-llm", "solar-open", "laguna", "mellum2",
    "minicpm5", "spark2_5", "ufakzeka", "flint", "tekken-num3", "k2-horizon", "soprano", "zonos3",
];

/// Those that only tests of the tokenizer draw, since many builds lack them.
pub fn rare_tokenizers() -> impl Iterator<Item = &'static str> {
    OTHER_KINDS.iter().chain(OTHER_PRE_TOKENIZERS).copied()
}

/// In order of rank, with `|` between the halves. No letter merges with itself, so a run of one letter stays a token
/// a letter. Merges across digits, spaces and punctuation make the pre-tokenizers' splits visible.
#[rustfmt::skip]
const MERGES: [&str; 40] = [
    " | ", " |t", "h|e", " |a", "i|n", "r|e", "o|n", " t|he", "e|r", " |s", "a|t", " |w", " |o", "e|n", " |c", "i|t",
    "i|s", "a|n", "o|r", "e|s", " |b", "e|d", " |f", "in|g", " |p", "o|u", " a|n", "a|l", "a|r", " t|o", " o|f",
    " an|d", "'|s", "1|2", "12|3", "123|4", ".|\n", "\n|\n", "(|)", " |1",
];

/// As SentencePiece spells it.
const SPACE: &str = "\u{2581}";
const CONTROLS: [&str; 4] = ["<s>", "</s>", "<unk>", "<|endoftext|>"];
const FIRST_CONTROL: u32 = 256 + MERGES.len() as u32;
pub(super) const LEAST_VOCABULARY: u32 = FIRST_CONTROL + CONTROLS.len() as u32;

// GGUF's token types.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// Byte-level BPE spells each byte as a visible character: itself if it is one, otherwise the next from U+0100.
fn visible(byte: u8) -> char {
    let moved = match byte {
        0..=32 => u32::from(byte),
        127..=160 => u32::from(byte) - 127 + 33,
        173 => 67,
        _ => return char::from(byte),
    };
    char::from_u32(256 + moved).unwrap_or(char::REPLACEMENT_CHARACTER)
}

fn spelled(text: &str) -> String {
    text.bytes().map(visible).collect()
}

static BPE_TOKENS: LazyLock<Value> = LazyLock::new(|| {
    let bytes = (0..=u8::MAX).map(|byte| visible(byte).to_string());
    let merged = MERGES.iter().map(|merge| spelled(&merge.replace('|', "")));
    Value::array(bytes.chain(merged).chain(CONTROLS.map(String::from)))
});

static BPE_MERGES: LazyLock<Value> =
    LazyLock::new(|| Value::array(MERGES.iter().map(|merge| spelled(merge).replace('|', " "))));

static SENTENCEPIECE_TOKENS: LazyLock<Value> = LazyLock::new(|| {
    let bytes = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>"));
    // A lone space needs a piece of its own, and takes the place of the first merge.
    let pieces = [" "].iter().chain(&MERGES[1..]).map(|merge| merge.replace('|', "").replace(' ', SPACE));
    Value::array(bytes.chain(pieces).chain(CONTROLS.map(String::from)))
});

/// The tokens before the controls, each with its type. PLaMo takes a byte with the number 0 for a missing one.
fn tokens_of_kind(kind: &str) -> Vec<(String, i32)> {
    let escaped = |text: &[u8]| text.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
    let piece = |merge: &&str| match kind {
        "rwkv" => escaped(merge.replace('|', "").as_bytes()),
        "plamo2" | "plamo3" => merge.replace('|', ""),
        _ if *merge == MERGES[0] => SPACE.into(),
        _ => merge.replace('|', "").replace(' ', SPACE),
    };
    let byte = |byte: u8| match kind {
        "rwkv" => (escaped(&[byte]), NORMAL),
        // These don't fall back on bytes.
        "t5" | "bert" if byte.is_ascii_graphic() => (char::from(byte).into(), NORMAL),
        "bert" => (format!("[unused{byte}]"), NORMAL),
        _ => (format!("<0x{byte:02X}>"), BYTE),
    };
    MERGES.iter().map(|merge| (piece(merge), NORMAL)).chain((0..=u8::MAX).map(byte)).collect()
}

pub(super) fn add(header: &mut Header, pre_tokenizer: &str, vocabulary: u32, adds_bos: bool) {
    let mut put = |key: &str, value| header.put(&format!("tokenizer.ggml.{key}"), value);
    let with_bytes = |byte_type| Vec::from_iter([byte_type; 256].into_iter().chain([NORMAL; MERGES.len()]));
    let (mut tokens, types) = if OTHER_KINDS.contains(&pre_tokenizer) {
        put("model", Value::one(pre_tokenizer));
        put("scores", Value::array((0..vocabulary).map(|token| -1.0 - token as f32 / 64.0)));
        put("merges", Value::array(MERGES[1..].iter().map(|merge| merge.replace(' ', SPACE).replace('|', " "))));
        let (tokens, types): (Vec<String>, Vec<i32>) = tokens_of_kind(pre_tokenizer).into_iter().unzip();
        (Value::array(tokens.into_iter().chain(CONTROLS.map(String::from))), types)
    } else if pre_tokenizer == SENTENCEPIECE {
        put("model", Value::one("llama"));
        put("scores", Value::array((0..vocabulary).map(|token| -(token as f32))));
        put("add_space_prefix", Value::one(false));
        (SENTENCEPIECE_TOKENS.clone(), with_bytes(BYTE))
    } else {
        put("model", Value::one("gpt2"));
        put("pre", Value::one(pre_tokenizer));
        put("merges", BPE_MERGES.clone());
        (BPE_TOKENS.clone(), with_bytes(NORMAL))
    };
    (LEAST_VOCABULARY..vocabulary).for_each(|token| tokens.push(format!("<unused{token}>")));
    put("tokens", tokens);
    let token_type = |token| match token {
        ..FIRST_CONTROL => types[token as usize],
        FIRST_CONTROL..LEAST_VOCABULARY => CONTROL,
        _ => UNUSED,
    };
    put("token_type", Value::array((0..vocabulary).map(token_type)));
    put("bos_token_id", Value::one(FIRST_CONTROL));
    put("eos_token_id", Value::one(FIRST_CONTROL + 1));
    put("unknown_token_id", Value::one(FIRST_CONTROL + 2));
    put("add_bos_token", Value::one(adds_bos));
    put("add_eos_token", Value::one(false));
}

/// The pre-tokenizer of a byte-level BPE model, or the name of any other kind of tokenizer.
pub(super) fn pre_tokenizer_of(header: &Header) -> &str {
    match header.text("tokenizer.ggml.model").unwrap_or("none") {
        "gpt2" => header.text("tokenizer.ggml.pre").unwrap_or("default"),
        "llama" => SENTENCEPIECE,
        other => other,
    }
}
