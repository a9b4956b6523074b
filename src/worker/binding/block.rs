//! A struct of llama.cpp's whose size and fields aren't known beforehand.

use std::ffi::c_void;

/// Several times the largest of them.
pub const BLOCK_BYTES: usize = 1024;

/// Every calling convention passes a large struct in memory, so a function reads the start of this and ignores the rest.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Block([u8; BLOCK_BYTES]);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    Integer(i32),
    Float(f32),
    Flag(bool),
    Pointer(*const c_void),
}

impl Value {
    /// Its alignment too.
    pub fn size(self) -> usize {
        match self {
            Value::Integer(_) | Value::Float(_) => 4,
            Value::Flag(_) => 1,
            Value::Pointer(_) => size_of::<usize>(),
        }
    }
}

impl Block {
    pub fn put(&mut self, offset: usize, value: Value) {
        let place = &mut self.0[offset..][..value.size()];
        match value {
            Value::Integer(number) => place.copy_from_slice(&number.to_ne_bytes()),
            Value::Float(number) => place.copy_from_slice(&number.to_ne_bytes()),
            Value::Flag(flag) => place[0] = flag.into(),
            Value::Pointer(address) => place.copy_from_slice(&address.expose_provenance().to_ne_bytes()),
        }
    }

    pub fn read<T: bytemuck::Pod>(&self, offset: usize) -> T {
        bytemuck::pod_read_unaligned(&self.0[offset..][..size_of::<T>()])
    }

    /// Whether a byte looks like one of a row of flags: some flag near it is set, and is no mere part of the number 1.
    pub fn is_among_flags(&self, offset: usize) -> bool {
        let mut near = offset.saturating_sub(8)..BLOCK_BYTES.min(offset + 9);
        near.any(|at| self.0[at] == 1 && self.read::<i32>(at / 4 * 4) != 1)
    }
}
