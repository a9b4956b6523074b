//! A tensor of the graph that is being computed, as a callback sees it.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};

use super::binding::Table;
use crate::model::TensorType;
use crate::result::{Argument, is_view};

/// llama.cpp's name for the logits, which are the last node of a pass.
pub const OUTPUT: &str = "result_output";

/// Mirrors `struct tensor` in adapter.c.
#[repr(C)]
pub struct RawTensor {
    name: *const c_char,
    operation: *const c_char,
    ggml_op: *const c_char,
    element_type: *const c_char,
    buffer: *const c_char,
    shape: [i64; 4],
    strides: [usize; 4],
    bytes: usize,
    offset: usize,
    viewed: *const c_void,
    data: *const u8,
    parameters: [i32; 16],
    to_float: Option<unsafe extern "C" fn(*const u8, *mut f32, i64)>,
    ggml_op_number: u32,
    is_on_host: bool,
    is_skipped: bool,
}

/// It can't outlive the callback that got it.
pub struct TensorRef<'a> {
    table: &'a Table,
    pointer: *const c_void,
    raw: RawTensor,
    pub name: &'a str,
    pub operation: &'a str,
    pub element_type: &'a str,
    pub shape: [i64; 4],
    /// In bytes.
    pub strides: [usize; 4],
}

/// # Safety
/// `text` is null, or ends with a NUL and lives for `'a`.
unsafe fn borrowed<'a>(text: *const c_char) -> &'a str {
    if text.is_null() { "" } else { unsafe { CStr::from_ptr(text) }.to_str().unwrap_or_default().trim() }
}

impl<'a> TensorRef<'a> {
    /// # Safety
    /// `pointer` is null, or a tensor that lives for `'a`.
    pub unsafe fn at(table: &'a Table, pointer: *const c_void) -> Option<TensorRef<'a>> {
        (!pointer.is_null()).then(|| unsafe {
            let mut raw: RawTensor = std::mem::zeroed();
            (table.describe_tensor)(pointer, &mut raw);
            let [name, operation, element_type] = [raw.name, raw.operation, raw.element_type].map(|it| borrowed(it));
            TensorRef { table, pointer, name, operation, element_type, shape: raw.shape, strides: raw.strides, raw }
        })
    }

    pub fn address(&self) -> usize {
        self.pointer.addr()
    }

    /// Whether no operation makes it: a weight, a cache, an input, or a copy from another backend.
    pub fn is_leaf(&self) -> bool {
        self.operation == "NONE"
    }

    /// A graph may hold branches that this pass doesn't take, and whose outputs are garbage.
    pub fn is_skipped(&self) -> bool {
        self.raw.is_skipped
    }

    pub fn computes(&self) -> bool {
        !self.is_leaf() && !is_view(self.operation) && !self.shape.contains(&0) && !self.is_skipped()
    }

    pub fn arguments(&self) -> Vec<TensorRef<'a>> {
        (0..).map_while(|at| unsafe { TensorRef::at(self.table, (self.table.argument)(self.pointer, at)) }).collect()
    }

    /// The tensor whose memory it shares.
    pub fn viewed(&self) -> Option<TensorRef<'a>> {
        unsafe { TensorRef::at(self.table, self.raw.viewed) }
    }

    /// In bytes, within the memory that it shares.
    pub fn offset(&self) -> usize {
        self.raw.offset
    }

    /// In bytes, from its first value to its last.
    pub fn size(&self) -> usize {
        self.raw.bytes
    }

    pub fn is_memory_of(&self, other: &TensorRef) -> bool {
        (self.raw.data, self.element_type, self.backend()) == (other.raw.data, other.element_type, other.backend())
    }

    /// Whether it can still be read where it lies once `node` has run.
    pub fn outlasts(&self, node: &TensorRef) -> bool {
        let [ours, theirs] = [self, node].map(|it| it.raw.data.addr()..it.raw.data.addr() + it.size());
        self.raw.is_on_host && node.raw.is_on_host && (ours.end <= theirs.start || theirs.end <= ours.start)
    }

    /// By its buffer. A device's pinned host buffer is where the CPU computes.
    pub fn backend(&self) -> &'a str {
        let name = unsafe { borrowed(self.raw.buffer) };
        if name.is_empty() || name.ends_with("_Host") { "CPU" } else { name }
    }

    pub fn ggml_op(&self) -> (&'a str, u32) {
        (unsafe { borrowed(self.raw.ggml_op) }, self.raw.ggml_op_number)
    }

    pub fn parameters(&self) -> [i32; 16] {
        self.raw.parameters
    }

    /// The name of the original, where this is a copy named `BACKEND#name#N`.
    pub fn original_name(&self) -> Option<&'a str> {
        self.name.split('#').nth(1)
    }

    pub fn weight_name(&self) -> Option<&'a str> {
        let name = self.is_leaf().then(|| self.original_name().unwrap_or(self.name))?;
        let is_weight = name.starts_with("blk.") || name.ends_with(".weight") || name.ends_with(".bias");
        (is_weight && !name.contains(' ')).then_some(name)
    }

    /// The name of the weight that it is, or is a view of.
    pub fn weight_behind(&self) -> Option<&'a str> {
        if is_view(self.operation) { self.viewed()?.weight_name() } else { self.weight_name() }
    }

    pub fn as_argument(&self) -> Argument {
        let weight = self.weight_name().map(String::from);
        Argument { weight, element_type: self.element_type.into(), shape: self.shape }
    }

    /// The build's plain C code for its type, if that is a quantized one.
    pub fn dequantizer(&self, stored_as: TensorType) -> Option<impl Fn(&[u8], &mut [f32]) + 'static> {
        let to_float = self.raw.to_float.filter(|_| stored_as.name.eq_ignore_ascii_case(self.element_type))?;
        Some(move |bytes: &[u8], values: &mut [f32]| {
            assert_eq!(bytes.len() as u64 * stored_as.block, values.len() as u64 * stored_as.bytes);
            // SAFETY: the lengths agree with the type's blocks.
            unsafe { to_float(bytes.as_ptr(), values.as_mut_ptr(), values.len() as i64) }
        })
    }

    /// Up to `most` of its bytes, from wherever it lies.
    pub fn bytes(&self, offset: usize, most: usize) -> Cow<'_, [u8]> {
        let length = most.min(self.raw.bytes.saturating_sub(offset));
        // SAFETY: the range lies within the tensor, which no backend touches during a callback.
        match length {
            0 => Cow::default(),
            _ if self.raw.is_on_host => unsafe { std::slice::from_raw_parts(self.raw.data.add(offset), length) }.into(),
            _ => {
                let mut bytes = vec![0; length];
                unsafe { (self.table.read_tensor)(self.pointer, bytes.as_mut_ptr(), offset, length) };
                bytes.into()
            }
        }
    }

    /// Nothing that [`Self::bytes`] has lent may be in use.
    pub fn overwrite(&self, bytes: &[u8]) {
        unsafe { (self.table.write_tensor)(self.pointer, bytes.as_ptr(), 0, bytes.len().min(self.size())) }
    }

    /// What the build's CPU backend makes of these inputs. What it doesn't write stays as the node has it.
    pub fn computed_on_cpu(&self, inputs: &[Cow<[u8]>]) -> Option<Vec<u8>> {
        let sizes = self.arguments().iter().map(TensorRef::size).collect::<Vec<_>>();
        inputs.iter().map(|bytes| bytes.len()).eq(sizes).then_some(())?;
        let inputs: Vec<*const u8> = inputs.iter().map(|bytes| bytes.as_ptr()).collect();
        let mut output = self.bytes(0, usize::MAX).into_owned();
        // SAFETY: each input, and the output, has the size of its tensor.
        unsafe { (self.table.compute_on_cpu)(self.pointer, inputs.as_ptr(), output.as_mut_ptr()) }.then_some(output)
    }
}
