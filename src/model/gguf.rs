//! A GGUF's header as plain data, and its encoding.

use std::collections::BTreeMap;

use super::{ByteOrder, TensorType};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
pub(super) const ALIGNMENT: u64 = 32;

// GGUF's codes for the types of metadata.
const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;
pub(super) const STRING: u32 = 8;
pub(super) const ARRAY: u32 = 9;
const U64: u32 = 10;
const F64: u32 = 12;

/// The size of one metadata item, for the types where it is fixed.
pub(super) fn item_size(kind: u32) -> Option<usize> {
    match kind {
        0 | 1 | BOOL => Some(1),
        2 | 3 => Some(2),
        U32 | I32 | F32 => Some(4),
        U64 | 11 | F64 => Some(8),
        _ => None,
    }
}

/// A metadata value. It stays encoded, so that it takes no more memory than it took in the file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Value {
    pub(super) kind: u32,
    /// The number of items, if this is an array.
    pub(super) length: Option<u64>,
    pub(super) encoded: Vec<u8>,
}

/// A Rust type that GGUF can hold as metadata.
pub(super) trait Item {
    const KIND: u32;
    fn encode(&self, out: &mut Vec<u8>);
}

macro_rules! items {
    ($($rust:ty = $kind:ident, |$item:ident, $out:ident| $encode:expr;)*) => {$(
        impl Item for $rust {
            const KIND: u32 = $kind;
            fn encode(&self, $out: &mut Vec<u8>) {
                let $item = self;
                $encode
            }
        }
    )*};
}

items! {
    u32 = U32, |number, out| out.extend(number.to_le_bytes());
    i32 = I32, |number, out| out.extend(number.to_le_bytes());
    u64 = U64, |number, out| out.extend(number.to_le_bytes());
    f32 = F32, |number, out| out.extend(number.to_le_bytes());
    bool = BOOL, |flag, out| out.push(u8::from(*flag));
    &str = STRING, |text, out| encode_text(text, out);
    String = STRING, |text, out| encode_text(text, out);
}

fn encode_text(text: &str, out: &mut Vec<u8>) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

impl Value {
    pub(super) fn one<T: Item>(item: T) -> Self {
        Self { length: None, ..Self::array([item]) }
    }

    pub(super) fn array<T: Item>(items: impl IntoIterator<Item = T>) -> Self {
        let mut array = Self { kind: T::KIND, length: Some(0), encoded: Vec::new() };
        items.into_iter().for_each(|item| array.push(item));
        array
    }

    pub(super) fn push<T: Item>(&mut self, item: T) {
        item.encode(&mut self.encoded);
        self.length = self.length.map(|length| length + 1);
    }

    /// The items of an array of numbers at these indices, as an array of the same type.
    pub(super) fn select(&self, indices: &[usize]) -> Option<Self> {
        let size = item_size(self.kind)?;
        let items: Option<Vec<_>> = indices.iter().map(|index| self.encoded.chunks(size).nth(*index)).collect();
        Some(Self { kind: self.kind, length: Some(indices.len() as u64), encoded: items?.concat() })
    }

    /// An integer or a flag, or an array's items; nothing for other types. Too large a number saturates.
    pub fn integers(&self) -> impl Iterator<Item = u32> {
        let size = item_size(self.kind).filter(|_| !matches!(self.kind, F32 | F64));
        size.into_iter().flat_map(|size| self.encoded.chunks(size)).map(|bytes| {
            let number = bytes.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte));
            u32::try_from(number).unwrap_or(u32::MAX)
        })
    }

    pub fn float(&self) -> Option<f32> {
        (self.kind == F32).then_some(f32::from_le_bytes(*self.encoded.first_chunk()?))
    }

    /// As a blueprint writes it, where it can.
    pub fn as_setting(&self) -> Option<String> {
        let (kind, items): (_, Vec<String>) = match self.kind {
            STRING => ("str", vec![self.text()?.to_owned()]),
            BOOL => ("bool", self.encoded.iter().map(|flag| (*flag != 0).to_string()).collect()),
            U32 => ("u32", self.encoded.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it).to_string()).collect()),
            I32 => ("i32", self.encoded.as_chunks().0.iter().map(|it| i32::from_le_bytes(*it).to_string()).collect()),
            U64 => ("u64", self.encoded.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it).to_string()).collect()),
            F32 => ("f32", self.encoded.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it).to_string()).collect()),
            _ => return None,
        };
        Some(format!("{kind}{}:{}", if self.length.is_some() { "[]" } else { "" }, items.join(",")))
    }

    /// A list that no key can hold. llama.cpp's complaint about it tells that it reads the key, and how.
    pub fn unreadable() -> Self {
        Self { kind: F64, length: Some(1), encoded: vec![0; 8] }
    }

    /// The items of an array of strings.
    pub(super) fn texts(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = if self.kind == STRING { &self.encoded[..] } else { &[] };
        std::iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk()?;
            let (text, after) = after.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
            rest = after;
            Some(text)
        })
    }

    pub fn text(&self) -> Option<&str> {
        let bytes = self.encoded.get(8..).filter(|_| self.kind == STRING && self.length.is_none())?;
        str::from_utf8(bytes).ok()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub name: String,
    /// The length of a row comes first.
    pub dimensions: Vec<u64>,
    pub stored_as: TensorType,
    /// Where the values start, counted from [`Header::data_start`].
    pub offset: u64,
}

impl Tensor {
    pub fn elements(&self) -> u64 {
        self.dimensions.iter().fold(1, |product, length| product.saturating_mul(*length))
    }

    pub fn bytes(&self) -> u64 {
        (self.elements() / self.stored_as.block).saturating_mul(self.stored_as.bytes)
    }

    pub fn layer(&self) -> Option<usize> {
        Self::layer_of(&self.name)
    }

    pub fn layer_of(name: &str) -> Option<usize> {
        name.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
    }

    /// The name without its layer: `attn_q.weight` for `blk.3.attn_q.weight`.
    pub fn role(&self) -> &str {
        Self::role_of(&self.name)
    }

    pub fn role_of(name: &str) -> &str {
        name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')).map_or(name, |(_, role)| role)
    }

    pub(super) fn row_length(&self) -> u64 {
        self.dimensions.first().copied().unwrap_or(1)
    }
}

/// Everything in a GGUF but the weights.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub metadata: BTreeMap<String, Value>,
    pub tensors: Vec<Tensor>,
    /// Where the tensors' values start in the file.
    pub data_start: u64,
    /// The size of the whole model, with all its parts if it is split.
    pub bytes: u64,
    /// That of the file. The values here are little-endian whatever it is, and so is their encoding.
    pub byte_order: ByteOrder,
}

impl Header {
    pub fn architecture(&self) -> &str {
        self.text("general.architecture").unwrap_or_default()
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.metadata.get(key)?.text()
    }

    /// One of the architecture's own keys, named without its prefix: `block_count` for `llama.block_count`.
    pub fn setting(&self, key: &str) -> Option<&Value> {
        self.metadata.get(&format!("{}.{key}", self.architecture()))
    }

    /// An integer setting, the largest if it differs by layer, or 0 if there is none.
    pub fn number(&self, key: &str) -> u32 {
        self.setting(key).and_then(|value| value.integers().max()).unwrap_or(0)
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().find(|tensor| tensor.name == name)
    }

    pub fn parameters(&self) -> u64 {
        self.tensors.iter().fold(0, |sum, tensor| sum.saturating_add(tensor.elements()))
    }

    pub(super) fn vocabulary(&self) -> u64 {
        let tokens = self.metadata.get("tokenizer.ggml.tokens").and_then(|tokens| tokens.length);
        tokens.unwrap_or_else(|| self.number("vocab_size").into())
    }

    pub(super) fn put(&mut self, key: &str, value: Value) {
        self.metadata.insert(key.to_owned(), value);
    }

    pub(super) fn put_setting(&mut self, key: &str, value: Value) {
        self.metadata.insert(format!("{}.{key}", self.architecture()), value);
    }

    /// Adds the plainest tokenizer of this size.
    pub fn with_tokenizer(mut self, vocabulary: u32) -> Header {
        super::tokenizer::add(&mut self, super::PRE_TOKENIZERS[0], vocabulary, false);
        self
    }

    /// Places the tensors one after another, which settles the offsets and the size.
    pub(super) fn lay_out(&mut self) {
        let mut end = 0u64;
        for tensor in &mut self.tensors {
            tensor.offset = end;
            end = end.saturating_add(tensor.bytes()).checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX);
        }
        self.data_start = self.encode().len() as u64;
        self.bytes = self.data_start.saturating_add(end);
    }

    /// The bytes up to the first tensor's values.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(1 << 14);
        out.extend(MAGIC);
        3u32.encode(&mut out);
        out.extend((self.tensors.len() as u64).to_le_bytes());
        out.extend((self.metadata.len() as u64).to_le_bytes());
        for (key, value) in &self.metadata {
            key.encode(&mut out);
            if value.length.is_some() {
                ARRAY.encode(&mut out);
            }
            value.kind.encode(&mut out);
            out.extend(value.length.into_iter().flat_map(u64::to_le_bytes));
            out.extend(&value.encoded);
        }
        for tensor in &self.tensors {
            tensor.name.encode(&mut out);
            (tensor.dimensions.len() as u32).encode(&mut out);
            out.extend(tensor.dimensions.iter().flat_map(|length| length.to_le_bytes()));
            tensor.stored_as.id.encode(&mut out);
            out.extend(tensor.offset.to_le_bytes());
        }
        out.resize(out.len().next_multiple_of(ALIGNMENT as usize), 0);
        out
    }
}
