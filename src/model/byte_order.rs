//! GGUF files of either byte order. pplfuzz makes and stores little-endian ones, and converts for the build at hand.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};

use super::error::excerpt;
use super::{Header, TensorType};

const PIECE_BLOCKS: u64 = 1 << 14;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum ByteOrder {
    #[default]
    Little,
    Big,
}

impl TensorType {
    /// The offset and size of each number in a block that is wider than a byte. `None` where no order of the bytes
    /// gives the same values: ggml reads the codebooks of the smallest IQ types differently on a big-endian machine.
    fn wide_fields(self) -> Option<&'static [(usize, usize)]> {
        use TensorType as T;
        Some(match self {
            T::I8 | T::F8_E4M3 | T::MXFP4 | T::NVFP4 => &[],
            T::F16 | T::BF16 | T::I16 | T::Q4_0 | T::Q8_0 | T::IQ4_NL | T::Q1_0 | T::Q2_0 => &[(0, 2)],
            T::F32 | T::I32 => &[(0, 4)],
            T::F64 | T::I64 => &[(0, 8)],
            T::Q4_1 | T::Q4_K | T::Q5_K | T::IQ4_XS => &[(0, 2), (2, 2)],
            T::Q5_0 => &[(0, 2), (2, 4)],
            T::Q5_1 => &[(0, 2), (2, 2), (4, 4)],
            T::Q2_K => &[(80, 2), (82, 2)],
            T::Q3_K => &[(108, 2)],
            T::Q6_K => &[(208, 2)],
            T::TQ1_0 => &[(52, 2)],
            T::TQ2_0 => &[(64, 2)],
            _ => return None,
        })
    }

    pub fn has_both_byte_orders(self) -> bool {
        self.wide_fields().is_some()
    }
}

impl ByteOrder {
    pub const NATIVE: ByteOrder = if cfg!(target_endian = "big") { ByteOrder::Big } else { ByteOrder::Little };

    /// Copies one GGUF file into this order, with the same values. A type that can't have them is `Unsupported`.
    pub fn convert(self, mut source: impl Read, mut out: impl Write) -> io::Result<()> {
        let (header, start) = Header::parse_into(&mut source, self).map_err(io::Error::other)?;
        out.write_all(&start)?;
        let mut tensors = Vec::from_iter(header.tensors.iter().filter(|_| header.byte_order != self));
        tensors.sort_by_key(|tensor| tensor.offset);
        let (mut position, mut piece) = (start.len() as u64, Vec::new());
        for tensor in tensors {
            let (name, stored_as) = (excerpt(&tensor.name), tensor.stored_as);
            let lacking = || format!("its tensor {name:?} is {}, which has only one byte order", stored_as.name);
            let fields =
                stored_as.wide_fields().ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, lacking()))?;
            let gap = header.data_start.saturating_add(tensor.offset).checked_sub(position);
            let gap = gap.ok_or_else(|| io::Error::other(format!("its tensor {name:?} overlaps another")))?;
            position += io::copy(&mut source.by_ref().take(gap), &mut out)?;
            let end = position.saturating_add(tensor.bytes());
            while position < end {
                piece.resize((end - position).min(PIECE_BLOCKS * stored_as.bytes) as usize, 0);
                source.read_exact(&mut piece)?;
                for block in piece.chunks_mut(stored_as.bytes as usize) {
                    fields.iter().for_each(|&(offset, size)| block[offset..][..size].reverse());
                }
                out.write_all(&piece)?;
                position += piece.len() as u64;
            }
        }
        io::copy(&mut source, &mut out).map(drop)
    }

    /// One of our own files in this order.
    pub fn of_gguf(self, bytes: Vec<u8>) -> io::Result<Vec<u8>> {
        if self == ByteOrder::Little {
            return Ok(bytes);
        }
        let mut converted = Vec::with_capacity(bytes.len());
        self.convert(&bytes[..], &mut converted).map(|()| converted)
    }

    /// The same for a file that ends with its header.
    pub fn of_header(self, bytes: &[u8]) -> io::Result<Vec<u8>> {
        let (_, mut converted) = Header::parse_into(bytes, self).map_err(io::Error::other)?;
        converted.resize(bytes.len(), 0);
        Ok(converted)
    }
}
