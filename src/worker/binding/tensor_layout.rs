//! Where one build keeps the fields of `ggml_tensor`, read off tensors whose every value is known.

use super::functions::{Functions, GgmlParameters, Handle, borrowed};
use crate::model::TensorType;

const SHAPE: [i64; 4] = [3, 5, 7, 11];
const SCALE: f32 = 0.375;
const VIEW_OFFSET: usize = 52;
/// Every build numbers its first operations below this, and has more.
const EARLY_OPERATIONS: u32 = 64;
const TRAITS_WORDS: usize = 7;

pub type ToFloat = unsafe extern "C" fn(*const u8, *mut f32, i64);

/// Offsets, by ggml's names.
#[derive(Debug, PartialEq)]
pub struct TensorLayout {
    pub r#type: usize,
    pub buffer: usize,
    pub ne: usize,
    pub nb: usize,
    pub op: usize,
    pub op_params: usize,
    pub flags: usize,
    pub src: usize,
    pub view_src: usize,
    pub view_offs: usize,
    pub data: usize,
    /// The flag of the nodes that a pass computes, or 0 where it computes all.
    pub compute_flag: i32,
    /// In words, within a type's traits.
    to_float: Option<usize>,
}

/// # Safety
/// The tensor is alive, and has a `T` there.
pub unsafe fn read<T>(tensor: Handle, offset: usize) -> T {
    unsafe { tensor.byte_add(offset).cast::<T>().read_unaligned() }
}

/// # Safety
/// The same.
pub unsafe fn write<T>(tensor: Handle, offset: usize, value: T) {
    unsafe { tensor.byte_add(offset).cast::<T>().write_unaligned(value) }
}

/// A ggml context for a few tensors without data.
pub struct Scratch<'a>(&'a Functions, pub Handle);

impl Scratch<'_> {
    pub fn new(functions: &Functions) -> Scratch<'_> {
        let parameters = GgmlParameters { bytes: 32 << 10, memory: std::ptr::null_mut(), no_alloc: true };
        Scratch(functions, unsafe { (functions.ggml_init)(parameters) })
    }

    pub fn tensor(&self, type_id: u32, shape: &[i64; 4]) -> Handle {
        unsafe { (self.0.ggml_new_tensor)(self.1, type_id, 4, shape.as_ptr()) }
    }

    pub fn graph(&self) -> Handle {
        unsafe { (self.0.ggml_new_graph_custom)(self.1, 16, false) }
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        unsafe { (self.0.ggml_free)(self.1) }
    }
}

impl TensorLayout {
    /// `None` unless each field is found in exactly one place.
    pub fn find(functions: &Functions) -> Option<TensorLayout> {
        let scratch = Scratch::new(functions);
        let new = |stored_as: TensorType| scratch.tensor(stored_as.id, &SHAPE);
        let [left, right, input, integers] =
            [TensorType::F32, TensorType::F32, TensorType::F32, TensorType::I32].map(new);
        // SAFETY: all of these lie in the scratch context, and nothing past a tensor's name is read.
        unsafe {
            let sum = (functions.ggml_add)(scratch.1, left, right);
            let scaled = (functions.ggml_scale)(scratch.1, sum, SCALE);
            let outer_view = (functions.ggml_view_1d)(scratch.1, left, 9, 4);
            let view = (functions.ggml_view_1d)(scratch.1, outer_view, 2, VIEW_OFFSET - 4);
            (functions.ggml_set_input)(input);
            let buffer = (functions.ggml_backend_alloc_ctx_tensors_from_buft)(
                scratch.1,
                (functions.ggml_backend_cpu_buffer_type)(),
            );

            let end = (functions.ggml_get_name)(left).addr().checked_sub(left.addr()).filter(|end| *end < 1024)?;
            let only = |size: usize, is_there: &dyn Fn(usize) -> bool| {
                let places = Vec::from_iter((0..=end - size).step_by(size.min(4)).filter(|at| is_there(*at)));
                places.first().copied().filter(|_| places.len() == 1)
            };
            let pointer = |tensor, to: Handle| only(size_of::<Handle>(), &|at| read::<Handle>(tensor, at) == to);
            let is_operation = |tensor, at, name| {
                let number = read::<u32>(tensor, at);
                number < EARLY_OPERATIONS && borrowed((functions.ggml_op_name)(number)) == name
            };
            let strides: [usize; 4] = std::array::from_fn(|axis| 4 * SHAPE[..axis].iter().product::<i64>() as usize);
            let is_new_flag = |at| read::<i32>(right, at) == 0 && read::<i32>(input, at) == 1;
            let mut layout = TensorLayout {
                r#type: only(4, &|at| [integers, left].map(|it| read::<u32>(it, at)) == [TensorType::I32.id, 0])?,
                buffer: pointer(left, buffer)?,
                ne: only(32, &|at| read::<[i64; 4]>(left, at) == SHAPE)?,
                nb: only(size_of_val(&strides), &|at| read::<[usize; 4]>(left, at) == strides)?,
                op: only(4, &|at| is_operation(sum, at, "ADD") && is_operation(scaled, at, "SCALE"))?,
                op_params: only(4, &|at| read::<f32>(scaled, at) == SCALE)?,
                flags: only(4, &is_new_flag)?,
                src: only(size_of::<[Handle; 2]>(), &|at| read::<[Handle; 2]>(sum, at) == [left, right])?,
                view_src: pointer(view, left)?,
                view_offs: only(size_of::<usize>(), &|at| {
                    at % align_of::<usize>() == 0 && read::<usize>(view, at) == VIEW_OFFSET
                })?,
                data: pointer(right, (functions.ggml_get_data)(right).cast_mut().cast())?,
                compute_flag: 0,
                to_float: traits(functions, TensorType::F16.id)
                    .and_then(|words| words.iter().position(|word| *word == functions.ggml_fp16_to_fp32_row as usize)),
            };
            (functions.ggml_build_forward_expand)(scratch.graph(), scaled);
            layout.compute_flag = read(scaled, layout.flags);
            let has_no_others = layout.sources().skip(2).all(|at| read::<Handle>(sum, at).is_null());
            (functions.ggml_backend_buffer_free)(buffer);
            (has_no_others && layout.src < layout.view_src).then_some(layout)
        }
    }

    /// The offset of each argument's place.
    pub fn sources(&self) -> impl Iterator<Item = usize> + use<> {
        (self.src..self.view_src).step_by(size_of::<Handle>())
    }

    pub fn to_float(&self, functions: &Functions, type_id: u32) -> Option<ToFloat> {
        // SAFETY: this word of the traits is that function for F16, and so for every type, or else null.
        unsafe { std::mem::transmute::<usize, Option<ToFloat>>(traits(functions, type_id)?[self.to_float?]) }
    }
}

/// The start of a type's traits.
fn traits(functions: &Functions, type_id: u32) -> Option<[usize; TRAITS_WORDS]> {
    let in_table =
        functions.ggml_get_type_traits.map(|it| unsafe { it(type_id).cast::<[usize; TRAITS_WORDS]>().read() });
    in_table.or_else(|| functions.ggml_internal_get_type_traits.map(|it| unsafe { it(type_id) }.read(0)))
}

#[cfg(all(test, feature = "builtin"))]
mod tests {
    use std::mem::offset_of;

    use llama_cpp_sys_2::{GGML_TENSOR_FLAG_COMPUTE, ggml_tensor as Tensor, ggml_type_traits};

    use super::*;

    #[test]
    fn a_tensor_s_fields_are_found_where_the_built_in_headers_have_them() {
        let functions = unsafe { Functions::find(&super::super::functions::builtin) }.unwrap();
        let declared = TensorLayout {
            r#type: offset_of!(Tensor, type_),
            buffer: offset_of!(Tensor, buffer),
            ne: offset_of!(Tensor, ne),
            nb: offset_of!(Tensor, nb),
            op: offset_of!(Tensor, op),
            op_params: offset_of!(Tensor, op_params),
            flags: offset_of!(Tensor, flags),
            src: offset_of!(Tensor, src),
            view_src: offset_of!(Tensor, view_src),
            view_offs: offset_of!(Tensor, view_offs),
            data: offset_of!(Tensor, data),
            compute_flag: GGML_TENSOR_FLAG_COMPUTE as i32,
            to_float: Some(offset_of!(ggml_type_traits, to_float) / size_of::<usize>()),
        };
        assert_eq!(TensorLayout::find(&functions), Some(declared));
    }
}
