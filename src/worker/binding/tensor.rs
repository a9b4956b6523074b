//! A tensor of the graph that is being computed, as a callback sees it.

use std::borrow::Cow;

use super::Api;
use super::functions::{Handle, borrowed};
use super::tensor_layout::{Scratch, TensorLayout, read, write};
use crate::model::TensorType;
use crate::result::{Argument, is_view};

/// llama.cpp's name for the logits, which are the last node of a pass.
pub const OUTPUT: &str = "result_output";

/// It can't outlive the callback that got it.
pub struct TensorRef<'a> {
    api: &'a Api,
    layout: &'a TensorLayout,
    pointer: Handle,
    /// Null until it has been placed.
    buffer: Handle,
    data: *const u8,
    pub name: &'a str,
    pub operation: &'a str,
    pub element_type: &'a str,
    pub shape: [i64; 4],
    /// In bytes.
    pub strides: [usize; 4],
}

impl<'a> TensorRef<'a> {
    /// # Safety
    /// `pointer` is null, or a tensor that lives for `'a`.
    pub(super) unsafe fn at(api: &'a Api, pointer: Handle) -> Option<TensorRef<'a>> {
        let (functions, layout) = (&api.functions, api.tensors.as_ref().filter(|_| !pointer.is_null())?);
        unsafe {
            let owner = Some(read::<Handle>(pointer, layout.view_src)).filter(|it| !it.is_null()).unwrap_or(pointer);
            Some(TensorRef {
                api,
                layout,
                pointer,
                buffer: read(owner, layout.buffer),
                data: read(pointer, layout.data),
                name: borrowed((functions.ggml_get_name)(pointer)),
                operation: borrowed((functions.ggml_op_desc)(pointer)),
                element_type: borrowed((functions.ggml_type_name)(read(pointer, layout.r#type))),
                shape: read(pointer, layout.ne),
                strides: read(pointer, layout.nb),
            })
        }
    }

    /// `offset` is the layout's, for a field of that type.
    fn field<T>(&self, offset: usize) -> T {
        unsafe { read(self.pointer, offset) }
    }

    fn is_on_host(&self) -> bool {
        !self.buffer.is_null() && unsafe { (self.api.functions.ggml_backend_buffer_is_host)(self.buffer) }
    }

    pub fn is_of_older_fork(&self) -> bool {
        self.api.functions.is_older_fork()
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
        let wanted = self.layout.compute_flag;
        !self.is_leaf() && self.field::<i32>(self.layout.flags) & wanted != wanted
    }

    pub fn computes(&self) -> bool {
        !self.is_leaf() && !is_view(self.operation) && !self.shape.contains(&0) && !self.is_skipped()
    }

    /// Optional arguments leave gaps, which don't count.
    pub fn arguments(&self) -> Vec<TensorRef<'a>> {
        self.layout.sources().filter_map(|at| unsafe { TensorRef::at(self.api, self.field(at)) }).collect()
    }

    /// The tensor whose memory it shares.
    pub fn viewed(&self) -> Option<TensorRef<'a>> {
        unsafe { TensorRef::at(self.api, self.field(self.layout.view_src)) }
    }

    /// In bytes, within the memory that it shares.
    pub fn offset(&self) -> usize {
        self.field(self.layout.view_offs)
    }

    /// In bytes, from its first value to its last.
    pub fn size(&self) -> usize {
        let is_placed = !self.buffer.is_null() && !self.data.is_null();
        if is_placed { unsafe { (self.api.functions.ggml_nbytes)(self.pointer) } } else { 0 }
    }

    pub fn is_memory_of(&self, other: &TensorRef) -> bool {
        (self.data, self.element_type, self.backend()) == (other.data, other.element_type, other.backend())
    }

    /// Whether it can still be read where it lies once `node` has run.
    pub fn outlasts(&self, node: &TensorRef) -> bool {
        let [ours, theirs] = [self, node].map(|it| it.data.addr()..it.data.addr() + it.size());
        self.is_on_host() && node.is_on_host() && (ours.end <= theirs.start || theirs.end <= ours.start)
    }

    /// By its buffer. A device's pinned host buffer is where the CPU computes.
    pub fn backend(&self) -> &'a str {
        let name_of = self.api.functions.ggml_backend_buffer_name;
        let name = if self.buffer.is_null() { "" } else { unsafe { borrowed(name_of(self.buffer)) } };
        if name.is_empty() || name.ends_with("_Host") { "CPU" } else { name }
    }

    pub fn ggml_op(&self) -> (&'a str, u32) {
        let number = self.field(self.layout.op);
        (unsafe { borrowed((self.api.functions.ggml_op_name)(number)) }, number)
    }

    pub fn parameters(&self) -> [i32; 16] {
        self.field(self.layout.op_params)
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
        let to_float = self.layout.to_float(&self.api.functions, self.field(self.layout.r#type));
        let to_float = to_float.filter(|_| stored_as.name.eq_ignore_ascii_case(self.element_type))?;
        Some(move |bytes: &[u8], values: &mut [f32]| {
            assert_eq!(bytes.len() as u64 * stored_as.block, values.len() as u64 * stored_as.bytes);
            // SAFETY: the lengths agree with the type's blocks.
            unsafe { to_float(bytes.as_ptr(), values.as_mut_ptr(), values.len() as i64) }
        })
    }

    /// Up to `most` of its bytes, from wherever it lies.
    pub fn bytes(&self, offset: usize, most: usize) -> Cow<'_, [u8]> {
        let length = most.min(self.size().saturating_sub(offset));
        // SAFETY: the range lies within the tensor, which no backend touches during a callback.
        match length {
            0 => Cow::default(),
            _ if self.is_on_host() => unsafe { std::slice::from_raw_parts(self.data.add(offset), length) }.into(),
            _ => {
                let mut bytes = vec![0; length];
                unsafe {
                    (self.api.functions.ggml_backend_tensor_get)(self.pointer, bytes.as_mut_ptr(), offset, length)
                };
                bytes.into()
            }
        }
    }

    /// Nothing that [`Self::bytes`] has lent may be in use.
    pub fn overwrite(&self, bytes: &[u8]) {
        unsafe {
            (self.api.functions.ggml_backend_tensor_set)(self.pointer, bytes.as_ptr(), 0, bytes.len().min(self.size()))
        }
    }

    /// What the build's CPU backend makes of these inputs. What it doesn't write stays as the node has it.
    pub fn computed_on_cpu(&self, inputs: &[Cow<[u8]>]) -> Option<Vec<u8>> {
        let sizes = self.arguments().iter().map(TensorRef::size).collect::<Vec<_>>();
        inputs.iter().map(|bytes| bytes.len()).eq(sizes).then_some(())?;
        let (functions, layout) = (&self.api.functions, self.layout);
        let backend = (*self.api.reference_backend.get_or_init(|| functions.reference_backend()))?;
        let (scratch, mut output) = (Scratch::new(functions), self.bytes(0, usize::MAX).into_owned());
        let node = self.detached(&scratch, output.as_mut_ptr());
        let places = layout.sources().filter(|at| !self.field::<Handle>(*at).is_null());
        // SAFETY: each input, and the output, has the size of its tensor.
        unsafe {
            for (at, (argument, bytes)) in places.zip(self.arguments().iter().zip(inputs)) {
                write(node, at, argument.detached(&scratch, bytes.as_ptr()));
            }
            write(node, layout.op, self.ggml_op().1);
            (functions.ggml_backend_supports_op)(backend, node).then_some(())?;
            let graph = scratch.graph();
            functions.ggml_graph_add_node?(graph, node);
            ((functions.ggml_backend_graph_compute)(backend, graph) == 0).then_some(output)
        }
    }

    /// A leaf like it, over other bytes.
    fn detached(&self, scratch: &Scratch, data: *const u8) -> Handle {
        let (layout, copy) = (self.layout, scratch.tensor(self.field(self.layout.r#type), &self.shape));
        // SAFETY: each value has its field's type.
        unsafe {
            write(copy, layout.nb, self.strides);
            write(copy, layout.op_params, self.parameters());
            write(copy, layout.flags, self.field::<i32>(layout.flags));
            write(copy, layout.data, data);
        }
        copy
    }
}
