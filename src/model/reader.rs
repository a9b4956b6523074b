//! Reads the header of any GGUF. Memory grows with the bytes that are really there, never with a count in the file.

use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::path::{Path, PathBuf};

use super::error::excerpt;
use super::gguf::{self, Header, Tensor, Value};
use super::{ByteOrder, HeaderError, ModelError, TensorType};

// Each limit is many times what the largest real models need.
const MOST_HEADER_BYTES: u64 = 128 << 20;
const MOST_KEYS: u64 = 1 << 16;
const MOST_TENSORS: u64 = 1 << 18;
const MOST_NAME_BYTES: u64 = 1 << 16;
// ggml's and llama.cpp's own limits.
const MOST_DIMENSIONS: u64 = 4;
const MOST_LAYERS: u32 = 4096;

fn malformed<T>(reason: impl Into<String>) -> Result<T, HeaderError> {
    Err(HeaderError::Malformed(reason.into()))
}

fn at_most(count: u64, limit: u64, what: &str) -> Result<u64, HeaderError> {
    if count > limit { malformed(format!("it claims {count} {what}, and the limit is {limit}")) } else { Ok(count) }
}

struct Parser<R> {
    source: R,
    position: u64,
    byte_order: ByteOrder,
    /// All that has been read, in this order.
    copy: Option<(ByteOrder, Vec<u8>)>,
}

impl<R: Read> Parser<R> {
    /// Makes numbers of this size, just read, little-endian.
    fn take_in(&mut self, bytes: &mut [u8], size: usize) {
        if self.byte_order == ByteOrder::Big {
            bytes.chunks_mut(size).for_each(<[u8]>::reverse);
        }
        match &mut self.copy {
            Some((ByteOrder::Little, copy)) => copy.extend(&*bytes),
            Some((ByteOrder::Big, copy)) => copy.extend(bytes.chunks(size).flat_map(|number| number.iter().rev())),
            None => {}
        }
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N], HeaderError> {
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes)?;
        self.position += N as u64;
        Ok(bytes)
    }

    fn number<const N: usize>(&mut self) -> Result<[u8; N], HeaderError> {
        let mut bytes = self.fixed()?;
        self.take_in(&mut bytes, N);
        Ok(bytes)
    }

    fn u32(&mut self) -> Result<u32, HeaderError> {
        self.number().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, HeaderError> {
        self.number().map(u64::from_le_bytes)
    }

    fn append(&mut self, items: u64, size: usize, out: &mut Vec<u8>) -> Result<(), HeaderError> {
        let (start, length) = (out.len(), items.saturating_mul(size as u64));
        self.position = at_most(self.position.saturating_add(length), MOST_HEADER_BYTES, "bytes of header")?;
        let read = self.source.by_ref().take(length).read_to_end(out)?;
        self.take_in(&mut out[start..], size);
        if read as u64 == length { Ok(()) } else { Err(HeaderError::CutOffHeader) }
    }

    /// Reads the magic and the version, of which only the second tells the byte order.
    fn start(&mut self) -> Result<(), HeaderError> {
        match self.fixed() {
            Ok(mut magic) if magic == *gguf::MAGIC => self.take_in(&mut magic, 1),
            Err(HeaderError::Io(error)) => return Err(HeaderError::Io(error)),
            _ => return Err(HeaderError::NotGguf),
        }
        let mut version: [u8; 4] = self.fixed()?;
        self.byte_order = if version.starts_with(&[0; 2]) { ByteOrder::Big } else { ByteOrder::Little };
        self.take_in(&mut version, 4);
        match u32::from_le_bytes(version) {
            2 | 3 => Ok(()),
            version => Err(HeaderError::Version(version)),
        }
    }

    fn name(&mut self) -> Result<String, HeaderError> {
        let length = at_most(self.u64()?, MOST_NAME_BYTES, "bytes in a name")?;
        let mut bytes = Vec::new();
        self.append(length, 1, &mut bytes)?;
        String::from_utf8(bytes).or_else(|_| malformed("a name in it is not UTF-8"))
    }

    fn value(&mut self, key: &str) -> Result<Value, HeaderError> {
        let (kind, length) = match self.u32()? {
            gguf::ARRAY => (self.u32()?, Some(self.u64()?)),
            kind => (kind, None),
        };
        let items = length.unwrap_or(1);
        let mut encoded = Vec::new();
        if let Some(size) = gguf::item_size(kind) {
            self.append(items, size, &mut encoded)?;
        } else if kind == gguf::STRING {
            for _ in 0..items {
                let bytes = self.u64()?;
                encoded.extend(bytes.to_le_bytes());
                self.append(bytes, 1, &mut encoded)?;
            }
        } else {
            return malformed(format!("its key {:?} has the unknown type {kind}", excerpt(key)));
        }
        Ok(Value { kind, length, encoded })
    }

    fn tensor(&mut self) -> Result<Tensor, HeaderError> {
        let name = self.name()?;
        let rank = at_most(self.u32()?.into(), MOST_DIMENSIONS, "dimensions in a tensor")?;
        let dimensions = (0..rank).map(|_| self.u64()).collect::<Result<_, _>>()?;
        let tensor = Tensor { name, dimensions, stored_as: TensorType::with_id(self.u32()?), offset: self.u64()? };
        if tensor.elements() > i64::MAX as u64 || !tensor.row_length().is_multiple_of(tensor.stored_as.block) {
            let (name, stored_as) = (excerpt(&tensor.name), tensor.stored_as.name);
            return malformed(format!(
                "its {stored_as} tensor {name:?} has the impossible shape {:?}",
                tensor.dimensions
            ));
        }
        Ok(tensor)
    }
}

impl ByteOrder {
    pub fn of_file(path: &Path) -> Result<ByteOrder, ModelError> {
        let read = || {
            let mut parser =
                Parser { source: File::open(path)?, position: 0, byte_order: ByteOrder::Little, copy: None };
            parser.start().map(|()| parser.byte_order)
        };
        read().map_err(|cause| ModelError::Read { path: path.to_owned(), cause })
    }
}

impl Header {
    /// Parses the start of one GGUF file. `bytes` is then the least size that the file can have.
    pub fn parse(source: impl Read) -> Result<Self, HeaderError> {
        Self::parse_with(&mut Parser { source, position: 0, byte_order: ByteOrder::Little, copy: None })
    }

    /// Also gives the bytes that it read, in this order.
    pub(super) fn parse_into(source: impl Read, order: ByteOrder) -> Result<(Self, Vec<u8>), HeaderError> {
        let mut parser = Parser { source, position: 0, byte_order: ByteOrder::Little, copy: Some((order, Vec::new())) };
        Ok((Self::parse_with(&mut parser)?, parser.copy.unwrap_or_default().1))
    }

    fn parse_with(parser: &mut Parser<impl Read>) -> Result<Self, HeaderError> {
        parser.start()?;
        let tensors = at_most(parser.u64()?, MOST_TENSORS, "tensors")?;
        let keys = at_most(parser.u64()?, MOST_KEYS, "metadata keys")?;

        let mut header = Self { byte_order: parser.byte_order, ..Self::default() };
        for _ in 0..keys {
            let key = parser.name()?;
            let value = parser.value(&key)?;
            if header.metadata.contains_key(&key) {
                return malformed(format!("it has the key {:?} twice", excerpt(&key)));
            }
            header.metadata.insert(key, value);
        }
        header.tensors = (0..tensors).map(|_| parser.tensor()).collect::<Result<_, _>>()?;

        let alignment = header.integer("general.alignment").map_or(gguf::ALIGNMENT, u64::from);
        if !alignment.is_power_of_two() {
            return malformed(format!("its alignment, {alignment}, is not a power of two"));
        }
        header.data_start = parser.position.next_multiple_of(alignment);
        let end = header.tensors.iter().map(|tensor| tensor.offset.saturating_add(tensor.bytes())).max();
        header.bytes = end.map_or(parser.position, |end| end.saturating_add(header.data_start));
        Ok(header)
    }

    /// Reads a model's header. Given the first part of a split model, it lists the tensors of all parts.
    pub fn read(path: &Path) -> Result<Self, ModelError> {
        let blame = |path: &Path, cause| ModelError::Read { path: path.to_owned(), cause };
        let mut header = Self::read_part(path).map_err(|cause| blame(path, cause))?;
        for part in header.other_parts(path).map_err(|cause| blame(path, cause))? {
            let more = Self::read_part(&part).map_err(|cause| blame(&part, cause))?;
            header.bytes = header.bytes.saturating_add(more.bytes);
            header.tensors.extend(more.tensors);
            at_most(header.tensors.len() as u64, MOST_TENSORS, "tensors").map_err(|cause| blame(path, cause))?;
        }
        header.check_is_model().map_err(|cause| blame(path, cause))?;
        Ok(header)
    }

    pub(super) fn read_part(path: &Path) -> Result<Self, HeaderError> {
        // Opening a pipe would block, so look first.
        let status = fs::metadata(path)?;
        if !status.is_file() {
            return Err(HeaderError::Io(io::Error::other("it is not a regular file")));
        }
        let header = Self::parse(BufReader::with_capacity(1 << 16, File::open(path)?))?;
        if header.bytes > status.len() {
            return Err(HeaderError::CutOffData { needed: header.bytes, present: status.len() });
        }
        Ok(Self { bytes: status.len(), ..header })
    }

    pub fn other_parts(&self, path: &Path) -> Result<Vec<PathBuf>, HeaderError> {
        let count = self.integer("split.count").unwrap_or(1);
        if count <= 1 {
            return Ok(Vec::new());
        }
        at_most(count.into(), u16::MAX.into(), "parts")?;
        let ending = |part: u32| format!("-{part:05}-of-{count:05}.gguf");
        let stem = path.file_name().and_then(|name| name.to_str()?.strip_suffix(&ending(1)));
        match stem {
            Some(stem) if self.integer("split.no").unwrap_or(0) == 0 => {
                Ok((2..=count).map(|part| path.with_file_name(format!("{stem}{}", ending(part)))).collect())
            }
            _ => malformed(format!("it is part of a split model; name the first part, which ends in {}", ending(1))),
        }
    }

    /// Whether this is a language model at all, rather than an adapter, a projector or a bare vocabulary.
    pub(super) fn check_is_model(&self) -> Result<(), HeaderError> {
        let architecture = self.architecture();
        if architecture.is_empty() || architecture.len() > 64 || !architecture.bytes().all(|c| c.is_ascii_graphic()) {
            return malformed("it names no architecture");
        }
        let layers = self.number("block_count");
        if layers == 0 || self.tensors.is_empty() {
            return malformed("it has no layers, so it is not a language model");
        }
        at_most(layers.into(), MOST_LAYERS.into(), "layers").map(drop)
    }

    fn integer(&self, key: &str) -> Option<u32> {
        self.metadata.get(key)?.integers().next()
    }
}
